"""The transformers config and class for a model folder, and that model without its weights."""

import inspect
import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from gsqflow.errors import GsqflowError
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.model_files import NAMED_WEIGHTS

# Architectures that transformers has, under names that it doesn't know.
ALIASES = {"kimi_k2": "deepseek_v3"}
MOST_ALLOCATED = 1 << 24  # numbers, in a tensor that a module makes without values


def dense_values(folder: Path) -> dict[str, Any]:
    """Return config.json as it would read for the dense model, in terms that transformers knows."""
    values = read_model_config(folder)
    for section in (values, values.get("text_config") or {}):
        section.pop("quantization_config", None)
    values.pop(NAMED_WEIGHTS, None)  # an export's weights have the usual names
    values["model_type"] = ALIASES.get(values["model_type"], values["model_type"])
    return values


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    """Return the model's config: of transformers' class if it has one, else of shipped code."""
    values = dense_values(folder)
    family = values["model_type"]
    if family in CONFIG_MAPPING:
        return CONFIG_MAPPING[family].from_dict(
            json.loads(json.dumps(values), object_hook=_as_float)
        )
    if "auto_map" not in values:
        raise GsqflowError(f"transformers doesn't know {family} models. A newer version may.")
    if not trust_remote_code:
        raise GsqflowError(
            f"{family} models need the code that ships with them. If you trust {folder}, set "
            "`trust_remote_code: true`."
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    vars(config).pop("quantization_config", None)
    return config


def _as_float(values: dict[str, Any]) -> Any:
    """Decode a float that transformers saved as, say, `{"__float__": "Infinity"}`."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def auto_class(config: Any, all_towers: bool = False) -> Any:
    """Return the class for a config: one for text alone if there is one, unless `all_towers`."""
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and (all_towers or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def build_empty(folder: Path, trust_remote_code: bool, all_towers: bool) -> Any:
    """Build the model with its parameters on the meta device, and its buffers real.

    Under torch.device("meta") the rotary buffers, which no checkpoint holds, would be lost.
    """
    torch_empty: Any = torch.empty

    # accelerate drops a parameter only once it has been allocated: 45 GB, for Kimi's experts.
    def empty(*size: Any, **options: Any) -> torch.Tensor:
        meta = torch_empty(*size, **options | {"device": "meta"})
        return meta if meta.numel() > MOST_ALLOCATED else torch_empty(*size, **options)

    with init_empty_weights(include_buffers=False), no_init_weights(), patch("torch.empty", empty):
        return build_random(folder, trust_remote_code, all_towers)


def build_random(folder: Path, trust_remote_code: bool, all_towers: bool = True) -> Any:
    """Build the model as its class initializes it, from torch's global random stream."""
    try:
        config = load_config(folder, trust_remote_code)
        remote = trust_remote_code and dense_values(folder)["model_type"] not in CONFIG_MAPPING
        return (
            auto_class(config, all_towers)
            .from_config(config, dtype=torch.float32, trust_remote_code=remote)
            .eval()
        )
    except GsqflowError:
        raise
    # Config classes, and a model's own code, raise errors of every type.
    except Exception as error:
        reason = " ".join(str(error).split()[:40])
        raise GsqflowError(
            f"transformers can't build {folder} as a causal language model: {reason}"
        ) from error


def cache_argument(model: Any) -> str:
    """Return the name of `forward`'s cache argument, which depends on transformers' version."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def replace_transposed_linears(model: nn.Module) -> set[str]:
    """Turn GPT-2's kind of linear into the usual one, and return the names of those weights."""
    transposed = {
        name: module for name, module in model.named_modules() if isinstance(module, Conv1D)
    }
    for name, module in transposed.items():
        model.set_submodule(name, nn.Linear(module.nx, module.nf, device="meta"))
    return {f"{name}.weight" for name in transposed}
