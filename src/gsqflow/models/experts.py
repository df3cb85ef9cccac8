"""A block's routed experts: where a checkpoint keeps them, and reading some of them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gsqflow.device import inference_type, portions
from gsqflow.errors import GsqflowError
from gsqflow.models.checkpoint import Checkpoint
from gsqflow.models.routing import DOWN, GATE_UP, PROJECTIONS, STACKS, Activation, Stacks
from gsqflow.models.shape import SLICE_WEIGHTS

ReadExperts = Callable[[range], Stacks]


def is_experts(module: nn.Module) -> bool:
    """Whether this is transformers' usual module of gated experts, with nothing added."""
    return (
        {name for name, _ in module.named_parameters()} == set(STACKS)
        and getattr(module, "is_concatenated", False)
        and not module.is_transposed
    )


def expert_name(module: str, expert: int, projection: str) -> str:
    return f"{module}.{expert}.{projection}"


def read_stacks(
    checkpoint: Checkpoint, key_of: Callable[[int, str], str], experts: range, device: torch.device
) -> Stacks:
    """Stack experts that are stored one linear at a time."""
    return stacks_from(lambda *place: checkpoint.read(key_of(*place), device=device), experts)


def stacks_from(weight_of: Callable[[int, str], Tensor], experts: range) -> Stacks:
    """`weight_of` is given an expert's number and the name of one of its linears."""
    return {
        stack: torch.stack([torch.cat([weight_of(n, p) for p in names]) for n in experts]).float()
        for stack, names in PROJECTIONS.items()
    }


def packed_experts(pack: Checkpoint, module: str, device: torch.device) -> ReadExperts:
    """Return a reader of the experts in a layer's `pack` result."""
    return lambda experts: read_stacks(
        pack, lambda expert, name: f"{expert_name(module, expert, name)}.weight", experts, device
    )


class Experts:
    """Their weights are never loaded with the block, but read a range of experts at a time."""

    def __init__(
        self, name: str, module: Any, checkpoint: Checkpoint, device: torch.device
    ) -> None:
        self.name, self.module = name, module
        self.local_name = re.sub(r"^.*?\.\d+\.", "", name)  # within its block
        self._checkpoint, self._device = checkpoint, device
        self.shapes = {stack: getattr(module, stack).shape for stack in STACKS}
        self.count = self.shapes[DOWN][0]
        self.activate: Activation = module._apply_gate
        # A checkpoint has either a tensor for each stack, or one for each linear of each expert.
        self.stack_keys: dict[str, str] = {}
        self.linear_keys: dict[tuple[int, str], str] = {}
        self.transposed: set[str] = set()  # the stacks stored as `[experts, inputs, outputs]`

    @property
    def keys(self) -> list[str]:
        return [*self.stack_keys.values(), *self.linear_keys.values()]

    @property
    def dtype(self) -> torch.dtype:
        return self._checkpoint.dtype(self.stack_keys.get(GATE_UP) or self._key(0, "gate_proj"))

    @cached_property
    def slices(self) -> list[range]:
        """Ranges of experts that are small enough to hold beside a block."""
        size = max(1, SLICE_WEIGHTS * self.count // sum(s.numel() for s in self.shapes.values()))
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def keeping(self, read: ReadExperts) -> ReadExperts:
        """Return a reader that, on a GPU, keeps as many slices as a portion of its memory holds."""
        if self._device.type == "cpu" or torch.is_grad_enabled():
            return read
        kept: dict[range, Stacks] = {}

        def read_once(experts: range) -> Stacks:
            if experts in kept:
                return kept[experts]
            stacks = read(experts)
            if torch.is_autocast_enabled("cuda"):
                stacks = {name: stack.bfloat16() for name, stack in stacks.items()}
            size = sum(stack.nbytes for stack in stacks.values())
            if (len(kept) + 1) * size <= portions(self._device).round:
                kept[experts] = stacks
            return stacks

        return read_once

    def check_complete(self) -> None:
        """Refuse missing experts without reading any."""
        if self.stack_keys:
            return
        for expert in range(self.count):
            for projection in chain(*PROJECTIONS.values()):
                self._key(expert, projection)

    def read_finite(self, experts: range, owner: str) -> Stacks:
        stacks = self.read(experts)
        for name, stack in stacks.items():
            if places := (~stack.isfinite().flatten(1).all(1)).nonzero()[:, 0].tolist():
                raise GsqflowError(
                    f"{owner}'s {name} of expert {experts[places[0]]} holds NaN or infinite values."
                )
        return stacks

    def read(self, experts: range) -> Stacks:
        if self.stack_keys:
            stacks = {stack: self._read_stack(stack, experts) for stack in STACKS}
        else:
            stacks = read_stacks(self._checkpoint, self._key, experts, self._device)
        for stack, weights in stacks.items():
            if weights.shape != (len(experts), *self.shapes[stack][1:]):
                raise GsqflowError(
                    f"{self.name}.{stack} has the shape {list(weights.shape[1:])} for each expert, "
                    f"but config.json implies {list(self.shapes[stack][1:])}."
                )
        return stacks

    @contextmanager
    def holding(self, experts: range) -> Iterator[None]:
        """Make the module one of these experts alone."""
        empty = {stack: getattr(self.module, stack) for stack in STACKS}
        try:
            for stack, weights in self.read(experts).items():
                narrow = weights.to(inference_type(self._device))
                setattr(self.module, stack, nn.Parameter(narrow, requires_grad=False))
            self.module.num_experts = len(experts)
            yield
        finally:
            self.module.num_experts = self.count
            for stack, parameter in empty.items():
                setattr(self.module, stack, parameter)

    def own_forward(self, inputs: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """Run the module's own code on one slice after another. Only for a few tokens."""
        total = torch.zeros_like(inputs)
        for experts in self.slices:
            inside = (chosen >= experts.start) & (chosen < experts.stop)
            if inside.any():
                with self.holding(experts):
                    own = (chosen - experts.start) * inside
                    total += type(self.module).forward(self.module, inputs, own, gates * inside)
        return total

    def _key(self, expert: int, projection: str) -> str:
        if (expert, projection) not in self.linear_keys:
            raise GsqflowError(
                f"The model's weight files lack {expert_name(self.name, expert, projection)}, "
                "or hold it in a form that is not supported."
            )
        return self.linear_keys[expert, projection]

    def _read_stack(self, stack: str, experts: range) -> Tensor:
        if stack not in self.stack_keys:
            raise GsqflowError(f"The model's weight files lack {self.name}.{stack}.")
        weights = self._checkpoint.read(self.stack_keys[stack], experts, self._device).float()
        return weights.mT.contiguous() if stack in self.transposed else weights
