"""Which models gsqflow knows the GGUF names and metadata of, without llama.cpp's converter."""

from pathlib import Path

from gsqflow.gguf.names import FAMILIES, ROPE_TYPES
from gsqflow.models.shape import ModelShape, read_model_config


def beyond_own_writer(shape: ModelShape, folder: Path) -> str | None:
    if shape.family not in FAMILIES:
        return f"it knows {' and '.join(FAMILIES)} models, and this one is {shape.family}"
    values = read_model_config(folder)
    # Of the two keys, transformers prefers the older. The rest of it is left to `preflight`.
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_TYPES:
        return f"it doesn't know the {kind} rotary embedding"
    if values.get("use_sliding_window") or values.get("hidden_act", "silu") != "silu":
        return f"it knows {shape.family} models with full attention and SiLU"
    if shape.family == "qwen3" and values.get("attention_bias"):
        return "it knows qwen3 models without biases"
    return None
