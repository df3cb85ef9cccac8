"""Who writes a model's base file: gsqflow itself, or llama.cpp's converter."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson

from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF
from gsqflow.gguf.names import FAMILIES, ROPE_TYPES
from gsqflow.gguf.pinned_converter import PIN, PINNED, unknown_architecture
from gsqflow.gguf.splitters import splitter_of
from gsqflow.models.shape import ModelShape, read_model_config
from gsqflow.models.sources import hub

TOKENIZER = "tokenizer.json"


def with_converter(config: Config, shape: ModelShape, folder: Path) -> Config:
    """Name the pinned converter where the config has no other source of the file that it needs."""
    gguf = config.gguf
    if GGUF.name not in config.export or config.init_gguf or gguf.base:
        return config
    if gguf.converter not in (None, PINNED):
        return config
    if problem := beyond_llama_cpp(shape, folder):
        raise GsqflowError(f"llama.cpp would run this model wrongly: {problem}. Set `export: hf`.")
    is_own = not gguf.converter and not beyond_own_writer(shape, folder)
    if is_own and not _has_other_tokenizer(config, folder):
        return config
    if unknown := unknown_architecture(read_model_config(folder)):
        raise GsqflowError(
            f"llama.cpp's converter, as of llama-cpp-python {PIN.version}, doesn't know {unknown}. "
            "Name a newer convert_hf_to_gguf.py as `gguf: {converter: PATH}`, or set `export: hf`."
        )
    return config.model_copy(update={"gguf": gguf.model_copy(update={"converter": PINNED})})


def beyond_own_writer(shape: ModelShape, folder: Path) -> str | None:
    if shape.family not in FAMILIES:
        return f"it knows {' and '.join(FAMILIES)} models, and this one is {shape.family}"
    values = read_model_config(folder)
    # Of the two keys, transformers prefers the older. The rest of it is left to `preflight`.
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_TYPES:
        return f"it doesn't know the {kind} rotary embedding"
    return beyond_llama_cpp(shape, folder)


def beyond_llama_cpp(shape: ModelShape, folder: Path) -> str | None:
    """Return what a Llama or Qwen3 model has that the converter would pass over in silence."""
    values = read_model_config(folder) if shape.family in FAMILIES else {}
    if values.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"a {shape.family} file always has SiLU, and not {values['hidden_act']}"
    if shape.family == "qwen3" and _has_sliding_layers(values):
        return "a qwen3 file has no sliding window"
    if shape.family == "qwen3" and values.get("attention_bias"):
        return "a qwen3 file has no bias in its attention's output"
    return None


def _has_sliding_layers(values: dict[str, Any]) -> bool:
    """Follow transformers' Qwen3Config, with its defaults."""
    if not (values.get("use_sliding_window") and values.get("sliding_window", 4096)):
        return False
    if kinds := values.get("layer_types"):
        return "sliding_attention" in kinds
    return bool(values.get("num_hidden_layers", 32) > values.get("max_window_layers", 28))


def _has_other_tokenizer(config: Config, folder: Path) -> bool:
    """Whether it is of a kind that gguf/vocabulary.py refuses. One that can't be read isn't."""
    path = folder / TOKENIZER

    def entry(key: str) -> Any:  # these precede the vocabulary, which is slow to read
        with path.open("rb") as file:
            return next(ijson.items(file, key), None)

    with suppress(GsqflowError, OSError, ijson.JSONError):
        if hub.is_hub_id(config.model) and not path.exists():
            hub.download(config.model, folder, [TOKENIZER])
        if entry("model.type") not in ("BPE", None):
            return True
        splitter = splitter_of({"pre_tokenizer": entry("pre_tokenizer")})
        return not (splitter or entry("model.byte_fallback"))
    return False
