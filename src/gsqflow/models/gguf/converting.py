"""Run llama.cpp's converter under our transformers: converting.py SCRIPT ARGUMENTS...

It reads config.json through `AutoConfig`, and expects the keys as they were published. From
transformers 5 on, some of those are gone by then, such as GPT-NeoX's `rotary_pct`.
"""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig

from gsqflow.models.shape import read_model_config


def run_converter(script: Path, arguments: list[str]) -> None:
    load = AutoConfig.from_pretrained

    def with_published_keys(folder: str | Path, **options: Any) -> Any:
        config = load(folder, **options)
        for key, value in read_model_config(Path(folder)).items():
            vars(config).setdefault(key, value)
        return config

    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))  # as Python does for a script
    with patch.object(AutoConfig, "from_pretrained", with_published_keys):
        runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    run_converter(Path(sys.argv[1]), sys.argv[2:])
