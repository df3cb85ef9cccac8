"""Routed experts as grouped matmuls: tokens are sorted by expert, and each matmul serves all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

# An expert's two matrices, stacked as `[experts, outputs, inputs]`.
GATE_UP, DOWN = STACKS = ("gate_up_proj", "down_proj")
# The linears that make up each stack's rows, in order.
PROJECTIONS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}

Stacks = dict[str, Tensor]
Activation = Callable[[Tensor], Tensor]  # from the outputs of GATE_UP to the inputs of DOWN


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
        each = torch.arange(experts.start, experts.stop, device=chosen.device)
        ends = torch.searchsorted(numbers, each, right=True, out_int32=True)
        return cls(tokens, rows, gates.flatten()[pairs].float().unsqueeze(1), ends)

    @property
    def counts(self) -> Tensor:
        """The number of tokens of each expert."""
        return self.ends.diff(prepend=self.ends.new_zeros(1))


def grouped_linear(rows: Tensor, stack: Tensor, dispatch: Dispatch) -> Tensor:
    device = rows.device.type
    # Autocast doesn't cover grouped_mm.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else stack.dtype
    return grouped_mm(rows.to(dtype), stack.to(dtype).mT, offs=dispatch.ends)


def stack_inputs(
    inputs: Tensor, dispatch: Dispatch, gate_up: Tensor, activate: Activation
) -> Stacks:
    """Return what each stack reads for each pair, given the inputs of the dispatch's tokens."""
    rows = inputs[dispatch.rows]
    return {GATE_UP: rows, DOWN: activate(grouped_linear(rows, gate_up, dispatch))}


def routed_output(
    inputs: Tensor, dispatch: Dispatch, stacks: Stacks, activate: Activation
) -> Tensor:
    """Return, for each of the dispatch's tokens, the gated sum of its experts' outputs."""
    hidden = stack_inputs(inputs, dispatch, stacks[GATE_UP], activate)[DOWN]
    outputs = grouped_linear(
        hidden * dispatch.gates.to(hidden.dtype), stacks[DOWN], dispatch
    ).float()
    return outputs.new_zeros(len(inputs), outputs.shape[1]).index_add_(0, dispatch.rows, outputs)
