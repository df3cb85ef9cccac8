"""Merging a LoRA adapter into a model's weights, as they are read."""

import math
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gsqflow.device import precision
from gsqflow.errors import GsqflowError
from gsqflow.json_values import read_json_object
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.models.sources.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PREFIX = "base_model.model."
# With any of these, the adapter is more than a low-rank sum on the stored weights.
OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "target_parameters", "trainable_token_indices", "arrow_config"),
)
# Other ways to initialize one, such as PiSSA, alter the base weights when it is loaded.
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_FIRST_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<table>embedding_)?A(\.weight)?")
_SECOND_FACTOR = re.compile(r".*\.lora_(embedding_)?B(\.weight)?")


def merge_adapter(model: BlockModel) -> None:
    """Have the model's checkpoint give `W + scale * B @ A`, rounded to the stored type."""
    settings = read_json_object(model.folder / ADAPTER_CONFIG)
    adapter = Checkpoint([model.folder / ADAPTER_WEIGHTS])
    _check_settings(settings)
    wholes: dict[str, str] = {}  # the adapter's keys, by that of the tensor that they change
    factors: dict[str, tuple[str, str, float]] = {}
    for key in adapter.keys:
        if match := _FIRST_FACTOR.fullmatch(key):
            second = "B".join(key.rsplit("A", 1))
            if second not in adapter.keys:
                raise _refusal(f"it lacks {second}")
            shape = [adapter.shape(second)[0], adapter.shape(key)[1]]
            target = _target(
                model, f"{match['module']}.weight", shape[:: -1 if match["table"] else 1]
            )
            factors[target] = key, second, _scale(settings, match["module"], adapter.shape(key)[0])
        elif not _SECOND_FACTOR.fullmatch(key):  # a module that was saved whole, or a bias
            wholes[_target(model, key.replace(".base_layer.", "."), adapter.shape(key))] = key
    for target in {*wholes, *factors}:
        edit = partial(_merged, adapter, wholes.get(target), factors.get(target))
        model.checkpoint.edits[target] = edit


def _merged(
    adapter: Checkpoint,
    whole: str | None,
    factors: tuple[str, str, float] | None,
    stored: Tensor,
    rows: slice,
) -> Tensor:
    weights = (adapter.read(whole)[rows] if whole else stored).float()
    if factors:
        first, second = (adapter.read(key).float() for key in factors[:2])
        if "lora_embedding_" in factors[0]:
            first, second = second.T, first.T
        with precision(first.device, torch.float32):  # a pass in bfloat16 may be reading them
            weights = weights + factors[2] * (second[rows] @ first)
    return weights.to(stored.dtype)


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise _refusal(f"it is of the type {settings.get('peft_type')}")
    for option in OTHER_METHODS:
        if settings.get(option):
            raise _refusal(f"it uses {option}")
    if settings.get("init_lora_weights") not in PLAIN_INITS:
        raise _refusal(f"it was initialized by {settings['init_lora_weights']}")


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = settings.get("alpha_pattern") or {}
    name = module.removeprefix(PREFIX)
    alphas = (
        alpha for ending, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({ending})", name)
    )
    alpha = next(alphas, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _target(model: BlockModel, name: str, shape: list[int]) -> str:
    """Return the source's key for a parameter that the adapter changes."""
    name, source = name.removeprefix(PREFIX), model.checkpoint
    ties = model.model.all_tied_weights_keys
    if name in (*ties, *ties.values()):
        raise _refusal(f"it changes {name}, which is tied to another matrix")
    key = model.source_keys.get(name, name)
    if key in source.transposed:
        raise _refusal(f"{name} is stored transposed")
    if key not in source.keys or source.shape(key) != shape:
        raise _refusal(f"the model's weight files have no {name} of the shape {shape}")
    if key in source.quantized:
        raise _refusal(f"{name} is already quantized")
    return key


def _refusal(reason: str) -> GsqflowError:
    return GsqflowError(
        f"The adapter can't be merged here: {reason}. Merge it with peft's `merge_and_unload`, "
        "save that model, and name its folder as `model`."
    )
