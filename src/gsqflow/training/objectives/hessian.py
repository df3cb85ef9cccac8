"""The error of some linears' outputs, which their Hessians give without any windows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.training.objectives.base import Workspace


@dataclass(frozen=True)
class LinearTarget:
    weight: Tensor
    hessian: Tensor  # of the training windows
    held_out_hessian: Tensor


class HessianObjective:
    """The mean over outputs of `‖(W - Ŵ)L‖²`, where `H = LLᵀ`."""

    is_static = True

    def __init__(self, targets: dict[str, LinearTarget], workspace: Workspace) -> None:
        self._targets, self._training = targets, workspace.training
        self.micro_batch = len(workspace.sequences)

    def describe(self) -> str:
        return "on Hessians alone"

    def expect(self, batches: Iterable[Sequence[int]]) -> None:
        """Do nothing, as there is no data to load."""

    def __call__(
        self, parameters: dict[str, Tensor], sequences: Sequence[int], on_device: Tensor
    ) -> Tensor:
        errors = []
        for name, target in self._targets.items():
            hessian = target.hessian if sequences[0] < self._training else target.held_out_hessian
            error = parameters[f"{name}.weight"].float() - target.weight
            errors.append(((error @ hessian) * error).sum(1))
        return torch.cat(errors).mean()
