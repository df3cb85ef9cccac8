"""A block's routed experts: where a checkpoint keeps them, and reading some of them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from gsqflow.device import inference_type, portions
from gsqflow.errors import GsqflowError
from gsqflow.models.experts.layout import BIAS, ExpertLayout, layout_of
from gsqflow.models.experts.routing import (
    DOWN,
    GATE_UP,
    PROJECTIONS,
    UNGATED_PROJECTIONS,
    ExpertFunction,
    Projections,
    Stacks,
)
from gsqflow.models.patching import with_parameters
from gsqflow.models.shape import SLICE_WEIGHTS
from gsqflow.models.sources.checkpoint import Checkpoint

ReadExperts = Callable[[range], Stacks]
# From the tokens, and the numbers and weights of their experts, to the sum of those experts.
Routed = Callable[[Tensor, Tensor, Tensor], Tensor]


def expert_name(module: str, expert: int, projection: str) -> str:
    return f"{module}.{expert}.{projection}"


def stacks_from(
    projections: Projections, weight_of: Callable[[int, str], Tensor], experts: range
) -> Stacks:
    """Stack the experts' linears. `weight_of` takes an expert's number and a linear's name."""
    return {
        stack: torch.stack([torch.cat([weight_of(n, p) for p in names]) for n in experts]).float()
        for stack, names in projections.items()
    }


def packed_experts(pack: Checkpoint, module: str, device: torch.device) -> ReadExperts:
    """Return a reader of the experts in a layer's `pack` result."""

    def key(expert: int, projection: str) -> str:
        return f"{expert_name(module, expert, projection)}.weight"

    projections = PROJECTIONS if key(0, "gate_proj") in pack.quantized else UNGATED_PROJECTIONS
    return partial(stacks_from, projections, lambda *place: pack.read(key(*place), device=device))


def find_experts(
    model: nn.Module, checkpoint: Checkpoint, device: torch.device
) -> dict[str, "Experts"]:
    experts = {}
    for name, module in model.named_modules():
        if layout := layout_of(module):
            kind = InputGatedExperts if layout.gates_inputs else Experts
            experts[name] = kind(model, name, layout, checkpoint, device)
    return experts


class Experts:
    """A block's routed experts, which are read a range at a time and never with the block."""

    def __init__(
        self,
        model: nn.Module,
        name: str,
        layout: ExpertLayout,
        checkpoint: Checkpoint,
        device: torch.device,
    ) -> None:
        self.name, self.layout, self.projections = name, layout, layout.projections
        self.module: Any = model.get_submodule(name)
        self._parent: Any = model.get_submodule(name.rpartition(".")[0])
        self.local_name = re.sub(r"^.*?\.\d+\.", "", name)  # within its block
        self._checkpoint, self._device = checkpoint, device
        self.shapes = {
            stack: layout.from_module(stack, getattr(self.module, stack)).shape
            for stack in self.projections
        }
        self.count, self.width = self.shapes[DOWN][:2]  # the latter of their inputs and outputs
        # A checkpoint has either a tensor for each stack, or one for each linear of each expert.
        self.stack_keys: dict[str, str] = {}
        self.linear_keys: dict[tuple[int, str], str] = {}
        self.transposed: set[str] = set()  # the stacks that are stored as the module's transpose
        self.bias_keys: dict[str, str] = {}  # by stack

    @property
    def keys(self) -> list[str]:
        """The checkpoint's keys for the experts' matrices."""
        return [*self.stack_keys.values(), *self.linear_keys.values()]

    @property
    def places(self) -> list[tuple[int, str]]:
        """Each linear, as its expert's number and its name within the expert."""
        return [(n, name) for n in range(self.count) for name in chain(*self.projections.values())]

    @property
    def dtype(self) -> torch.dtype:
        stack, names = next(iter(self.projections.items()))
        return self._checkpoint.dtype(self.stack_keys.get(stack) or self._key(0, names[0]))

    @cached_property
    def slices(self) -> list[range]:
        """Ranges of experts that are small enough to hold beside a block."""
        size = max(1, SLICE_WEIGHTS * self.count // sum(s.numel() for s in self.shapes.values()))
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def function(self, experts: range) -> ExpertFunction:
        """Return what these experts compute, given their stacks."""
        return ExpertFunction(self._activate, self._read_biases(experts), self.layout.gates_inputs)

    def keeping(self, read: ReadExperts) -> ReadExperts:
        """Return a reader that casts as autocast would, once for all batches.

        On a GPU it also keeps as many slices as a portion of its memory holds.
        """
        if torch.is_grad_enabled():
            return read
        kept: dict[range, Stacks] = {}
        room = 0 if self._device.type == "cpu" else portions(self._device).round

        def read_once(experts: range) -> Stacks:
            if experts in kept:
                return kept[experts]
            stacks = read(experts)
            if torch.is_autocast_enabled(self._device.type):
                stacks = {name: stack.bfloat16() for name, stack in stacks.items()}
            if (len(kept) + 1) * sum(stack.nbytes for stack in stacks.values()) <= room:
                kept[experts] = stacks
            return stacks

        return read_once

    def check_complete(self) -> None:
        """Refuse missing experts without reading any."""
        if not self.stack_keys:
            for place in self.places:
                self._key(*place)

    def read_finite(self, experts: range, owner: str) -> Stacks:
        stacks = self.read(experts)
        biases = {stack + BIAS: bias for stack, bias in self._read_biases(experts).items()}
        for name, stack in (stacks | biases).items():
            rows = stack.flatten(1)  # whose extremes show any such value, and copy nothing
            is_finite = rows.amin(1).isfinite() & rows.amax(1).isfinite()
            if places := (~is_finite).nonzero()[:, 0].tolist():
                raise GsqflowError(
                    f"{owner}'s {name} of expert {experts[places[0]]} holds NaN or infinite values."
                )
        return stacks

    def read(self, experts: range) -> Stacks:
        """Return `[experts, outputs, inputs]`, with the gate's rows first, however it is stored."""
        if self.stack_keys:
            return {stack: self._read_stack(stack, experts) for stack in self.projections}
        stacks = stacks_from(self.projections, self._read_linear, experts)
        for stack, weights in stacks.items():
            self._check_shape(stack, weights, len(experts), self.shapes[stack])
        return stacks

    def read_linears(self, experts: range) -> dict[str, Tensor]:
        """Return each linear as `[outputs, inputs]`, under its name in a packed layer."""
        linears = {}
        for stack, weights in self.read(experts).items():
            names = self.projections[stack]
            for expert, matrix in zip(experts, weights, strict=True):
                for name, rows in zip(names, matrix.chunk(len(names)), strict=True):
                    linears[expert_name(self.local_name, expert, name)] = rows
        return linears

    @property
    def linear_shapes(self) -> dict[str, list[int]]:
        """The shapes of what `read_linears` returns for all experts."""
        return {
            expert_name(self.local_name, expert, name): [rows // len(names), width]
            for stack, names in self.projections.items()
            for count, rows, width in [self.shapes[stack]]
            for expert in range(count)
            for name in names
        }

    def as_stored(self, stack: str, weights: Tensor) -> Tensor:
        """Arrange a stack as the checkpoint has it."""
        weights = self.layout.to_module(stack, weights)
        return weights.mT if stack in self.transposed else weights

    @contextmanager
    def holding(self, experts: range) -> Iterator[None]:
        """Load these experts into the module, as if it had no others."""
        parameters = {}
        for suffix, stacks in (("", self.read(experts)), (BIAS, self._read_biases(experts))):
            for stack, values in stacks.items():
                weights = self.layout.to_module(stack, values).to(inference_type(self._device))
                parameters[stack + suffix] = weights.contiguous()
        only_these = patch.object(self.module, "num_experts", len(experts), create=True)
        with with_parameters(self.module, parameters), only_these:
            yield

    def stand_in(self, routed: Routed) -> tuple[nn.Module, Callable[..., Any]]:
        """Return a module and a `forward` for it, with which `routed` takes the experts' place."""
        return self.module, routed

    def sliced_forward(self, inputs: Tensor, *routing: Tensor) -> Tensor:
        """Run transformers' code on one slice of experts after another. Only for a few tokens."""
        total, (chosen, gates) = torch.zeros_like(inputs), routing
        for experts in self.slices:
            inside = (chosen >= experts.start) & (chosen < experts.stop)
            if inside.any():
                with self.holding(experts):
                    local = (chosen - experts.start) * inside
                    total += type(self.module).forward(self.module, inputs, local, gates * inside)
        return total

    def _activate(self, outputs: Tensor) -> Tensor:
        if GATE_UP not in self.projections:
            return self.module.act_fn(outputs)
        return self.module._apply_gate(self.layout.to_module(GATE_UP, outputs))

    def _key(self, expert: int, projection: str) -> str:
        if (expert, projection) not in self.linear_keys:
            raise GsqflowError(
                f"The model's weight files lack {expert_name(self.name, expert, projection)}, "
                "or hold it in a form that is not supported."
            )
        return self.linear_keys[expert, projection]

    def _read_linear(self, expert: int, projection: str) -> Tensor:
        return self._checkpoint.read(self._key(expert, projection), device=self._device)

    def _read_stack(self, stack: str, experts: range) -> Tensor:
        weights = self._read_rows(stack, self.stack_keys.get(stack), experts)
        return self.layout.from_module(stack, weights).contiguous()

    def _read_biases(self, experts: range) -> Stacks:
        stacks = self.projections if self.layout.has_biases else ()
        read = {n: self._read_rows(n + BIAS, self.bias_keys.get(n), experts) for n in stacks}
        return {stack: self.layout.from_module(stack, biases) for stack, biases in read.items()}

    def _read_rows(self, name: str, key: str | None, experts: range) -> Tensor:
        """Return these experts' part of one of the module's parameters."""
        if key is None:
            raise GsqflowError(f"The model's weight files lack {self.name}.{name}.")
        values = self._checkpoint.read(key, experts, self._device).float()
        values = values.mT if name in self.transposed else values
        self._check_shape(name, values, len(experts), getattr(self.module, name).shape)
        return values

    def _check_shape(self, name: str, values: Tensor, count: int, whole: torch.Size) -> None:
        if values.shape != (count, *whole[1:]):
            raise GsqflowError(
                f"{self.name}.{name} has the shape {list(values.shape[1:])} for each expert, "
                f"but config.json implies {list(whole[1:])}."
            )


class InputGatedExperts(Experts):
    """Experts whose module never learns the router's choices, so its parent is replaced."""

    def stand_in(self, routed: Routed) -> tuple[nn.Module, Callable[..., Any]]:
        def forward(hidden: Tensor) -> tuple[Tensor, Tensor]:
            inputs = hidden.flatten(0, -2)
            gates, logits = self._parent.router(inputs)
            chosen = logits.topk(self._parent.top_k).indices
            outputs = routed(inputs, chosen, gates.gather(1, chosen))
            return self._parent.shared_expert(inputs) + outputs, logits

        return self._parent, forward

    def sliced_forward(self, inputs: Tensor, *_: Tensor) -> Tensor:
        by_expert = inputs.unflatten(0, (self.count, -1))
        outputs = torch.zeros_like(by_expert)
        for experts in self.slices:
            rows = slice(experts.start, experts.stop)
            if (tokens := by_expert[rows]).any():
                with self.holding(experts):
                    outputs[rows] = type(self.module).forward(self.module, tokens).view_as(tokens)
        return outputs.flatten(0, 1)

    def _activate(self, outputs: Tensor) -> Tensor:
        gate, up = outputs.chunk(2, -1)
        return up * self.module.act_fn(gate)
