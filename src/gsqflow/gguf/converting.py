"""Run llama.cpp's converter under our transformers: converting.py TRUST SCRIPT ARGUMENTS...

It reads config.json through `AutoConfig`, and expects the keys as they were published. From
transformers 5 on, some of those are gone by then, such as GPT-NeoX's `rotary_pct`.
For some families it also runs the model's own code unasked, which needs a TRUST of `True` here.
"""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig, AutoTokenizer

from gsqflow.models.shape import read_model_config


def run_converter(script: Path, arguments: list[str], trust_remote_code: bool) -> None:
    load_config, load_tokenizer = AutoConfig.from_pretrained, AutoTokenizer.from_pretrained
    distrust = {} if trust_remote_code else {"trust_remote_code": False}

    def config_of(folder: str | Path, **options: Any) -> Any:
        config = load_config(folder, **options | distrust)
        published = read_model_config(Path(folder))
        of_text = published.get("text_config") or {}
        for section, values in ((config, published), (config.get_text_config(), of_text)):
            for key, value in values.items():
                vars(section).setdefault(key, value)
        return config

    def tokenizer_of(folder: str | Path, **options: Any) -> Any:
        return load_tokenizer(folder, **options | distrust)

    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))  # as Python does for a script
    with (
        patch.object(AutoConfig, "from_pretrained", config_of),
        patch.object(AutoTokenizer, "from_pretrained", tokenizer_of),
    ):
        runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    run_converter(Path(sys.argv[2]), sys.argv[3:], sys.argv[1] == "True")
