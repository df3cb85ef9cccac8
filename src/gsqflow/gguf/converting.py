"""Run llama.cpp's converter under our transformers.

It expects config.json's keys as they were first published. For some families it also runs the
model's own code unasked, which needs `trust_remote_code` here.
"""

import json
import logging
import os
import runpy
import sys
import traceback
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoTokenizer

from gsqflow.models.published_keys import published_keys
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import Checkpoint


def become_converter(
    script: Path,
    arguments: list[str],
    trust_remote_code: bool,
    log: Path,
    served: Checkpoint | None = None,
) -> int:
    """Run the converter as if this process, a fork, were its own, and return its exit code.

    It is `served` any such weights in place of those in the model's one weight file.
    """
    # These stay open until the process ends.
    output = log.open("w", buffering=1, encoding="utf-8", errors="replace")
    nothing = Path(os.devnull).open(encoding="utf-8")  # noqa: SIM115
    for number, file in enumerate((nothing, output, output)):
        os.dup2(file.fileno(), number)
    sys.stdin, sys.stdout, sys.stderr = nothing, output, output
    logging.root.handlers.clear()
    torch.set_num_threads(1)  # a fork would wait for ever for any threads of an earlier job
    # It brings its own version of the gguf library.
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    try:
        if served:
            _serve(served, script)
        run_converter(script, arguments, trust_remote_code)
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code)
        return int(bool(ending.code))
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _serve(weights: Checkpoint, script: Path) -> None:
    """Stand in for the pinned converter's reader of safetensors, which reads each when it must."""

    def as_bytes(key: str) -> NDArray[np.uint8]:
        return weights.read_stored(key).contiguous().flatten().view(torch.uint8).numpy()

    tensors = {
        key: SimpleNamespace(dtype=t.dtype, shape=tuple(t.shape), mmap_bytes=partial(as_bytes, key))
        for key, t in sorted(weights.stored.items())
    }
    sys.path.insert(0, str(script.parent / "gguf-py"))
    library: Any = import_module("gguf.utility")
    library.SafetensorsLocal = lambda _path: nullcontext(tensors)


def run_converter(script: Path, arguments: list[str], trust_remote_code: bool) -> None:
    load_config, load_tokenizer = AutoConfig.from_pretrained, AutoTokenizer.from_pretrained
    load_json, distrust = json.load, {} if trust_remote_code else {"trust_remote_code": False}
    model = Path(arguments[0])
    stored, published = read_model_config(model), published_keys(model)

    def restore(values: dict[str, Any]) -> None:
        values.update(published)
        for key in (key for key, value in published.items() if value is None):
            del values[key]

    def config_of(folder: str | Path, **options: Any) -> Any:
        config = load_config(folder, **options | distrust)
        of_text = stored.get("text_config") or {}
        for section, values in ((config, stored), (config.get_text_config(), of_text)):
            for key, value in values.items():
                vars(section).setdefault(key, value)
        restore(vars(config.get_text_config()))
        return config

    def json_of(file: IO[str], **options: Any) -> Any:
        """For families with Mamba layers, the converter reads config.json by itself."""
        values = load_json(file, **options)
        if str(getattr(file, "name", "")) == str(model / "config.json"):
            restore(values.get("text_config") or values)
        return values

    def tokenizer_of(folder: str | Path, **options: Any) -> Any:
        return load_tokenizer(folder, **options | distrust)

    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))  # as Python does for a script
    with (
        patch.object(AutoConfig, "from_pretrained", config_of),
        patch.object(AutoTokenizer, "from_pretrained", tokenizer_of),
        patch.object(json, "load", json_of),
    ):
        runpy.run_path(str(script), run_name="__main__")
