"""Going back through a layer's routed experts, with one slice of them in memory at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.models.experts.routed import Experts
from gsqflow.models.experts.routing import DOWN, Dispatch, first_stack


class DifferentiableExperts:
    """Stands in for the experts, on the way forward and on the way back."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts
        with torch.no_grad():  # the weights themselves need no gradients
            self._read = experts.keeping(experts.read)

    def __call__(self, inputs: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        return _Routed.apply(inputs, chosen, gates, self)

    def output(self, inputs: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for numbers, dispatch in self._dispatches(chosen, gates):
            tokens, stacks = inputs[dispatch.tokens], self._read(numbers)
            total[dispatch.tokens] += self.experts.function(numbers)(tokens, dispatch, stacks)
        return total

    @torch.enable_grad()
    def gradients(
        self, inputs: Tensor, chosen: Tensor, gates: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients by the inputs and by the gates."""
        inputs, gates = inputs.detach().requires_grad_(), gates.detach().requires_grad_()
        grad_inputs, grad_gates = torch.zeros_like(inputs), torch.zeros_like(gates)
        for numbers, dispatch in self._dispatches(chosen, gates):
            tokens, function = dispatch.tokens[dispatch.rows], self.experts.function(numbers)
            with block_precision(inputs.device):
                name = first_stack(stacks := self._read(numbers))
                rows, dispatch = function.pairs(inputs[dispatch.tokens], dispatch)
                first = function.linear(name, stacks, rows, dispatch)
                second = function.linear(DOWN, stacks, inner := function.activate(first), dispatch)
            by_inputs, by_gates, by_first, by_second = torch.autograd.grad(
                second * dispatch.gates, [inputs, gates, first, second], upstream[tokens]
            )
            grad_inputs, grad_gates = grad_inputs + by_inputs, grad_gates + by_gates
            self.observe(name, numbers, dispatch, rows.detach(), by_first)
            self.observe(DOWN, numbers, dispatch, inner.detach(), by_second)
        return grad_inputs, grad_gates

    def observe(
        self, stack: str, numbers: range, dispatch: Dispatch, inputs: Tensor, gradient: Tensor
    ) -> None:
        """Let a subclass see a stack's inputs, and the gradient by its outputs."""

    def _dispatches(self, chosen: Tensor, gates: Tensor) -> Iterator[tuple[range, Dispatch]]:
        for numbers in self.experts.slices:
            if len((dispatch := Dispatch.of(chosen, gates, numbers)).tokens):
                yield numbers, dispatch


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, chosen: Tensor, gates: Tensor, owner: DifferentiableExperts
    ) -> Tensor:
        context.save_for_backward(inputs, chosen, gates)
        context.owner = owner
        return owner.output(inputs, chosen, gates)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor, None]:
        grad_inputs, grad_gates = context.owner.gradients(*context.saved_tensors, upstream)
        return grad_inputs, None, grad_gates, None
