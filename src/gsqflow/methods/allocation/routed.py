"""The sensitivity of a layer's routed experts. Each of their two stacks counts as one matrix."""

from itertools import pairwise

import torch
from torch import Tensor

from gsqflow.activations.shares import FISHER_FRACTION, relative_sizes
from gsqflow.methods.allocation.rounding import NEARLY_ZERO
from gsqflow.methods.allocation.sensitivity import BandHessians, Sensitivity
from gsqflow.methods.fisher.routed import DifferentiableExperts
from gsqflow.models.experts.routed import Experts
from gsqflow.models.experts.routing import Dispatch


class RoutedSensitivity(DifferentiableExperts):
    def __init__(self, experts: Experts, tokens: int, device: torch.device, weighted: bool) -> None:
        super().__init__(experts)
        self.sensitivities = {
            stack: Sensitivity((count * rows, width), tokens, device)
            for stack, (count, rows, width) in experts.shapes.items()
        }
        self.inputs = {
            stack: BandHessians(width, tokens, device, weighted)
            for stack, (_, _, width) in experts.shapes.items()
        }

    def read_rows(self, stack: str, rows: list[int]) -> Tensor:
        """Read rows of a stack, which are numbered through all experts."""
        places = (divmod(row, self.experts.shapes[stack][1]) for row in rows)
        read = self.experts.read
        return torch.stack([read(range(n, n + 1))[stack][0, row].clone() for n, row in places])

    def observe(
        self, stack: str, numbers: range, dispatch: Dispatch, inputs: Tensor, gradient: Tensor
    ) -> None:
        # As in the Hessians that GPTQ will get, or a sink that experts make would seem unprotected.
        gates = dispatch.gates.detach().square().flatten()
        squares = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square()
        information = (squares * relative_sizes(inputs)).clamp_min(NEARLY_ZERO)
        fisher = information * (gates.sum() / information.sum())
        self.inputs[stack].add(inputs[None], gates.lerp(fisher, FISHER_FRACTION)[None])
        spans, count = pairwise([0, *dispatch.ends.tolist()]), gradient.shape[1]
        for expert, (start, stop) in zip(numbers, spans, strict=True):
            rows = slice(expert * count, (expert + 1) * count)
            self.sensitivities[stack].add(inputs[start:stop], gradient[start:stop], rows)
