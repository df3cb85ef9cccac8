"""What travels from block to block, and how it enters a block's arguments.

Besides the hidden states, some models hand each block a further input that depends on the
tokens, and some let blocks leave tensors for later ones in a shared mapping. Gemma 4 does both.
"""

import re
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# What the model passes to a block besides its hidden states, by position or by name.
Arguments = dict[int | str, Any]


@dataclass(frozen=True)
class States:
    hidden: Tensor
    # By `input.LAYER.ARGUMENT` or `shared.ARGUMENT.KEY.POSITION`, each with sequences first.
    side: dict[str, Tensor] = field(default_factory=dict)

    def after(self, layer: int, outputs: "States") -> "States":
        """Return the next layer's inputs, given what this one made of these."""
        kept = {name: value for name, value in self.side.items() if outlasts(name, layer)}
        return States(outputs.hidden, kept | outputs.side)


def is_shared(name: str) -> bool:
    """Return whether a block left the tensor of this name for later blocks."""
    return not name.startswith("input.")


def outlasts(name: str, layer: int) -> bool:
    return not name.startswith(f"input.{layer}.")


def is_read_by(name: str, layer: int) -> bool:
    return is_shared(name) or name.startswith(f"input.{layer}.")


def input_name(layer: int, argument: int | str) -> str:
    return f"input.{layer}.{argument}"


def differing(first: Arguments, second: Arguments) -> list[int | str]:
    """Return the tensor arguments that two calls with different tokens disagree on."""
    tensors = {slot: value for slot, value in first.items() if isinstance(value, Tensor)}
    return [slot for slot, value in tensors.items() if not torch.equal(value, second[slot])]


def filled(template: Arguments, layer: int, side: dict[str, Tensor]) -> Arguments:
    """Return the arguments for one call, from those that were recorded for inputs of its shape."""
    arguments = dict(template)
    for slot, value in template.items():
        if (name := input_name(layer, slot)) in side:
            arguments[slot] = side[name].to(value.dtype)
        elif _is_shared_mapping(value):
            arguments[slot] = shared = type(value)()
            for name in sorted(name for name in side if name.startswith(f"shared.{slot}.")):
                key: int | str = name.split(".")[2]
                key = int(key) if str(key).isdecimal() else key
                shared[key] = (*shared.get(key, ()), side[name])
    return arguments


def left_behind(
    template: Arguments, arguments: Arguments, side: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return what a call added to its shared mappings, or changed in them."""
    entries: dict[str, Tensor] = {}
    for slot in (slot for slot, value in template.items() if _is_shared_mapping(value)):
        for key, tensors in arguments[slot].items():
            if not isinstance(tensors, tuple) or not re.fullmatch(r"\w+", str(key)):
                raise TypeError(f"blocks share `{slot}` in a form that is not supported")
            entries |= {f"shared.{slot}.{key}.{n}": tensor for n, tensor in enumerate(tensors)}
    return {name: tensor for name, tensor in entries.items() if side.get(name) is not tensor}


def _is_shared_mapping(value: Any) -> bool:
    return isinstance(value, MutableMapping) and not value
