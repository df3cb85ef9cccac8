"""Which errors in a linear's outputs the whole model minds most.

With `g` the probe's gradient by the outputs, an error `e` in them costs about `e·G·e`, where
`G = mean(‖x‖²·g'g)`. The whole of `G` would be larger than the model, and mostly noise. Its few
main directions are found in one pass, from its product with random signs (Nyström's method).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from gsqflow.activations.power import EPSILON
from gsqflow.portions import OUTPUT_DIRECTIONS

LARGEST_TOKEN = 4.0  # in medians; an attention sink would otherwise be all of `G`
RIDGE = 1e-3  # keeps directions that are only rounding noise from being magnified


@dataclass(frozen=True)
class OutputCosts:
    """`G` is about `directions @ directions.T`, and its diagonal has a mean of 1."""

    directions: Tensor  # [outputs, rank]
    diagonal: Tensor  # of the whole of `G`

    def tensors(self, linear: str) -> dict[str, Tensor]:
        return {f"{linear}.{name}": part.bfloat16() for name, part in vars(self).items()}

    @classmethod
    def by_linear(cls, tensors: Mapping[str, Tensor]) -> dict[str, Self]:
        linears = (key.removesuffix(".diagonal") for key in tensors if key.endswith(".diagonal"))
        return {n: cls(tensors[f"{n}.directions"], tensors[f"{n}.diagonal"]) for n in linears}


class OutputSketch:
    """Accumulates what `OutputCosts` are made from."""

    def __init__(self, outputs: int, device: torch.device) -> None:
        rank = min(outputs, OUTPUT_DIRECTIONS)
        self._product = torch.zeros(outputs, rank, device=device)  # of `G` and the signs
        self._core = torch.zeros(rank, rank, device=device)  # with the signs on both sides
        self._diagonal = torch.zeros(outputs, device=device)

    def move_to(self, device: torch.device) -> None:
        for name, sums in vars(self).items():
            setattr(self, name, sums.to(device))

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        """Add a linear's inputs, and the gradient by its outputs."""
        rows = gradient.flatten(0, -2)
        lengths = torch.linalg.vector_norm(inputs.flatten(0, -2), dim=1, dtype=torch.float32)
        sizes = lengths * torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
        limits = (LARGEST_TOKEN * sizes.median() / sizes.clamp_min(EPSILON)).clamp_max(1)
        rows = rows * (lengths * limits).unsqueeze(1).to(rows.dtype)
        projected = rows @ _signs(*self._product.shape, rows.dtype, rows.device)
        self._product += rows.T @ projected
        self._core.addmm_(projected.float().T, projected.float())
        self._diagonal += rows.square().sum(0, dtype=torch.float32)

    def costs(self) -> OutputCosts | None:
        """Return None if no logit depends on these outputs."""
        if not (scale := self._diagonal.mean()) > 0:
            return None
        core = self._core / scale
        core.diagonal().add_(RIDGE * core.diagonal().mean() + EPSILON)
        root = torch.linalg.cholesky(core, upper=True)
        directions = torch.linalg.solve_triangular(root, self._product, upper=True, left=False)
        return OutputCosts(directions.contiguous() / scale, self._diagonal / scale)


@lru_cache(maxsize=8)
def _signs(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = torch.randint(2, (rows, columns), generator=torch.Generator().manual_seed(0))
    return (2 * bits - 1).to(device, dtype)
