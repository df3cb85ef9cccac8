"""The sensitivity of a layer's routed experts, which share a format and so are measured as one."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.methods.allocation.sensitivity import BandHessians, Sensitivity
from gsqflow.models.experts.routed import Experts
from gsqflow.models.experts.routing import DOWN, Dispatch, first_stack


class RoutedSensitivity:
    """Stands in for the experts in both passes, and holds one slice of them at a time."""

    def __init__(
        self, experts: Experts, tokens: int, device: torch.device, limit_outliers: bool
    ) -> None:
        self._experts, shapes = experts, experts.shapes
        self.sensitivities = {
            stack: Sensitivity((count * rows, width), tokens, device)
            for stack, (count, rows, width) in shapes.items()
        }
        self.inputs = {
            stack: BandHessians(width, tokens, device, limit_outliers)
            for stack, (_, _, width) in shapes.items()
        }

    def __call__(self, inputs: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        return _Routed.apply(inputs, chosen, gates, self)

    def read_rows(self, stack: str, rows: list[int]) -> Tensor:
        """Read rows of a stack, which are numbered through all experts."""
        places = (divmod(row, self._experts.shapes[stack][1]) for row in rows)
        read = self._experts.read
        return torch.stack([read(range(n, n + 1))[stack][0, row].clone() for n, row in places])

    def output(self, inputs: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        total, experts = torch.zeros_like(inputs, dtype=torch.float32), self._experts
        for numbers, dispatch in self._dispatches(chosen, gates):
            tokens, stacks = inputs[dispatch.tokens], experts.read(numbers)
            total[dispatch.tokens] += experts.function(numbers)(tokens, dispatch, stacks)
        return total

    @torch.enable_grad()
    def gradients(
        self, inputs: Tensor, chosen: Tensor, gates: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take note of the tokens, and return the gradients by the inputs and by the gates."""
        inputs, gates = inputs.detach().requires_grad_(), gates.detach().requires_grad_()
        grad_inputs, grad_gates = torch.zeros_like(inputs), torch.zeros_like(gates)
        for numbers, dispatch in self._dispatches(chosen, gates):
            tokens, stacks = dispatch.tokens[dispatch.rows], self._experts.read(numbers)
            function, name = self._experts.function(numbers), first_stack(stacks)
            with block_precision(inputs.device):
                rows, dispatch = function.pairs(inputs[dispatch.tokens], dispatch)
                first = function.linear(name, stacks, rows, dispatch)
                second = function.linear(DOWN, stacks, inner := function.activate(first), dispatch)
            by_inputs, by_gates, by_first, by_second = torch.autograd.grad(
                second * dispatch.gates, [inputs, gates, first, second], upstream[tokens]
            )
            grad_inputs, grad_gates = grad_inputs + by_inputs, grad_gates + by_gates
            self._add(name, numbers, dispatch, rows.detach(), by_first)
            self._add(DOWN, numbers, dispatch, inner.detach(), by_second)
        return grad_inputs, grad_gates

    def _dispatches(self, chosen: Tensor, gates: Tensor) -> Iterator[tuple[range, Dispatch]]:
        for numbers in self._experts.slices:
            if len((dispatch := Dispatch.of(chosen, gates, numbers)).tokens):
                yield numbers, dispatch

    def _add(
        self, stack: str, numbers: range, dispatch: Dispatch, inputs: Tensor, gradient: Tensor
    ) -> None:
        self.inputs[stack].add((inputs * dispatch.gates.detach())[None])
        spans, count = pairwise([0, *dispatch.ends.tolist()]), gradient.shape[1]
        for expert, (start, stop) in zip(numbers, spans, strict=True):
            rows = slice(expert * count, (expert + 1) * count)
            self.sensitivities[stack].add(inputs[start:stop], gradient[start:stop], rows)


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, chosen: Tensor, gates: Tensor, owner: RoutedSensitivity
    ) -> Tensor:
        context.save_for_backward(inputs, chosen, gates)
        context.owner = owner
        return owner.output(inputs, chosen, gates)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor, None]:
        grad_inputs, grad_gates = context.owner.gradients(*context.saved_tensors, upstream)
        return grad_inputs, None, grad_gates, None
