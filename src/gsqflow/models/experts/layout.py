"""How a transformers module arranges its routed experts, and the way to and from our stacks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gsqflow.models.experts.routing import GATE_UP, PROJECTIONS, UNGATED_PROJECTIONS, Projections

BIAS = "_bias"  # appended to a stack's name
# These are handed every token once for each expert, already multiplied by the router's weight.
GATING_THEIR_INPUTS = ("Llama4TextExperts",)


@dataclass(frozen=True)
class ExpertLayout:
    projections: Projections
    has_biases: bool = False
    is_transposed: bool = False  # a stack is `[experts, inputs, outputs]`
    is_interleaved: bool = False  # the outputs of the gate and of up alternate
    gates_inputs: bool = False

    def to_module(self, stack: str, values: Tensor) -> Tensor:
        """Rearrange `[experts, outputs, inputs]`, or biases of `[experts, outputs]`."""
        if self.is_interleaved and stack == GATE_UP:
            values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return values.mT if self.is_transposed and values.ndim == 3 else values

    def from_module(self, stack: str, values: Tensor) -> Tensor:
        """Undo `to_module`."""
        values = values.mT if self.is_transposed and values.ndim == 3 else values
        if self.is_interleaved and stack == GATE_UP:
            values = values.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return values


def layout_of(module: Any) -> ExpertLayout | None:
    """Return the layout of a module of routed experts with at most biases added, or else None."""
    if type(module).__name__ in GATING_THEIR_INPUTS:
        return ExpertLayout(PROJECTIONS, is_transposed=True, gates_inputs=True)
    if not hasattr(module, "is_concatenated"):  # which transformers gives all its other experts
        return None
    names = {name for name, _ in module.named_parameters()}
    for projections in (PROJECTIONS, UNGATED_PROJECTIONS):
        biases = {stack + BIAS for stack in projections}
        if names in ({*projections}, {*projections, *biases}):
            is_interleaved = not module.is_concatenated
            return ExpertLayout(projections, biases < names, module.is_transposed, is_interleaved)
    return None


def is_experts(module: nn.Module) -> bool:
    return layout_of(module) is not None
