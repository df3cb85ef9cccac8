"""Routed experts as grouped matmuls: tokens are sorted by expert, and each matmul serves all."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

# An expert's two matrices, stacked as `[experts, outputs, inputs]`.
GATE_UP, DOWN = "gate_up_proj", "down_proj"
UP = "up_proj"  # in the place of GATE_UP, for experts without a gate

Stacks = dict[str, Tensor]
Projections = dict[str, tuple[str, ...]]  # the linears that make up each stack's rows, in order
PROJECTIONS: Projections = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}
UNGATED_PROJECTIONS: Projections = {UP: ("up_proj",), DOWN: ("down_proj",)}


@dataclass(frozen=True)
class Dispatch:
    """The pairs of a token and one of some experts that a router chose, sorted by expert."""

    tokens: Tensor  # each token that is in a pair, once and ascending
    rows: Tensor  # for each pair, its token's place in `tokens`
    gates: Tensor  # `[pairs, 1]`: the router's weights
    ends: Tensor  # for each expert, where its pairs end

    @classmethod
    def of(cls, chosen: Tensor, gates: Tensor, experts: range) -> Self:
        """Pick the pairs of `experts` from a router's `[tokens, choices]` numbers and weights."""
        numbers = chosen.flatten()
        pairs = ((numbers >= experts.start) & (numbers < experts.stop)).nonzero()[:, 0]
        numbers, order = numbers[pairs].sort(stable=True)
        pairs = pairs[order]
        tokens, rows = (pairs // chosen.shape[1]).unique(return_inverse=True)
        expert_numbers = torch.arange(experts.start, experts.stop, device=chosen.device)
        ends = torch.searchsorted(numbers, expert_numbers, right=True, out_int32=True)
        return cls(tokens, rows, gates.flatten()[pairs].float().unsqueeze(1), ends)

    @property
    def counts(self) -> Tensor:
        """The number of tokens of each expert."""
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    @property
    def owners(self) -> Tensor:
        """For each pair, its expert's place among these experts."""
        pairs = torch.arange(len(self.rows), dtype=self.ends.dtype, device=self.ends.device)
        return torch.searchsorted(self.ends, pairs, right=True)


def grouped_linear(rows: Tensor, stack: Tensor, dispatch: Dispatch) -> Tensor:
    device = rows.device.type
    # Autocast doesn't cover grouped_mm.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else stack.dtype
    return grouped_mm(rows.to(dtype), stack.to(dtype).mT, offs=dispatch.ends)


def first_stack(stacks: Stacks) -> str:
    return GATE_UP if GATE_UP in stacks else UP


@dataclass(frozen=True)
class ExpertFunction:
    """All that some experts compute with, other than their matrices."""

    activate: Callable[[Tensor], Tensor]  # from the first stack's outputs to the inputs of DOWN
    biases: Stacks = field(default_factory=dict)  # `[experts, outputs]`
    gates_inputs: bool = False  # whether the router weighs an expert's input, and not its output

    def pairs(self, inputs: Tensor, dispatch: Dispatch) -> tuple[Tensor, Dispatch]:
        """Return each pair's input, and the dispatch with the gates that its output has to take."""
        rows = inputs[dispatch.rows]
        if not self.gates_inputs:
            return rows, dispatch
        return rows * dispatch.gates, replace(dispatch, gates=torch.ones_like(dispatch.gates))

    def linear(self, stack: str, stacks: Stacks, rows: Tensor, dispatch: Dispatch) -> Tensor:
        outputs = grouped_linear(rows, stacks[stack], dispatch)
        if not self.biases:
            return outputs
        return outputs + self.biases[stack].to(outputs.dtype)[dispatch.owners]

    def stack_inputs(
        self, inputs: Tensor, dispatch: Dispatch, stacks: Stacks
    ) -> tuple[Stacks, Dispatch]:
        """Return each stack's inputs, and the dispatch as `pairs` returns it."""
        first, (rows, dispatch) = first_stack(stacks), self.pairs(inputs, dispatch)
        hidden = self.activate(self.linear(first, stacks, rows, dispatch))
        return {first: rows, DOWN: hidden}, dispatch

    def __call__(self, inputs: Tensor, dispatch: Dispatch, stacks: Stacks) -> Tensor:
        """Return, for each of the dispatch's tokens, the gated sum of its experts' outputs."""
        read, dispatch = self.stack_inputs(inputs, dispatch, stacks)
        gated = read[DOWN] * dispatch.gates.to(read[DOWN].dtype)
        del read  # which is as large as the outputs
        outputs = grouped_linear(gated, stacks[DOWN], dispatch).float()
        if self.biases:
            outputs = outputs + dispatch.gates * self.biases[DOWN][dispatch.owners]
        sums = outputs.new_zeros(len(inputs), outputs.shape[1])
        return sums.index_add_(0, dispatch.rows, outputs)
