"""What a model's config.json says about its size."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gsqflow.errors import GsqflowError

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class ModelShape(BaseModel):
    family: str
    layers: int
    width: int
    mlp_width: int | None
    query_width: int
    key_width: int
    vocabulary: int
    positions: int | None
    tied: bool
    bytes_per_weight: int


def read_shape(folder: Path) -> ModelShape:
    """Read config.json, and refuse the models that it shows we can't quantize."""
    path = folder / "config.json"
    try:
        outer: dict[str, Any] = json.loads(path.read_text("utf-8"))
        config = outer | (outer.get("text_config") or {})
        if config.get("quantization_config"):
            raise GsqflowError(f"{folder} is already quantized; start from the original model.")
        if any(config.get(key) for key in _EXPERT_COUNTS):
            raise GsqflowError(f"{folder} is a mixture of experts, which is not supported.")
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        dtype = config.get("dtype") or config.get("torch_dtype")
        return ModelShape(
            family=outer["model_type"],
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config.get("intermediate_size"),
            query_width=heads * head_width,
            key_width=(config.get("num_key_value_heads") or heads) * head_width,
            vocabulary=config["vocab_size"],
            positions=config.get("max_position_embeddings"),
            tied=config.get("tie_word_embeddings", True),
            bytes_per_weight=4 if dtype == "float32" else 2,
        )
    except OSError as error:
        raise GsqflowError(f"Can't read {path}: {error.strerror}.") from error
    except KeyError as error:
        raise GsqflowError(
            f"{path} has no {error}; this kind of model is not supported."
        ) from error
    except (ValueError, TypeError, AttributeError) as error:
        raise GsqflowError(f"{path} is not a valid model config: {error}") from error
