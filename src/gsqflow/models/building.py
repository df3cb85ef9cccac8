"""The transformers config and class for a model folder, and that model without its weights."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.initialization import no_init_weights

from gsqflow.errors import GsqflowError
from gsqflow.models.shape import read_model_config

# Architectures that transformers has, under names that it doesn't know.
ALIASES = {"kimi_k2": "deepseek_v3"}


def dense_values(folder: Path) -> dict[str, Any]:
    """Return config.json as it would read for the dense model, in terms that transformers knows."""
    values = read_model_config(folder)
    for section in (values, values.get("text_config") or {}):
        section.pop("quantization_config", None)
    values["model_type"] = ALIASES.get(values["model_type"], values["model_type"])
    return values


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    """Prefer transformers' own classes, even where the model's code may be run."""
    values = dense_values(folder)
    family = values["model_type"]
    if family in CONFIG_MAPPING:
        return CONFIG_MAPPING[family].from_dict(values)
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


def auto_class(config: Any, all_towers: bool = False) -> Any:
    """Return the class for a config: one for text alone if there is one, unless `all_towers`."""
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and (all_towers or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def build_empty(folder: Path, trust_remote_code: bool, all_towers: bool) -> Any:
    try:
        config = load_config(folder, trust_remote_code)
        remote = trust_remote_code and dense_values(folder)["model_type"] not in CONFIG_MAPPING
        # Under torch.device("meta") the rotary buffers, which no checkpoint holds, would be lost.
        with init_empty_weights(include_buffers=False), no_init_weights():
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
