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
from gsqflow.activations.shares import window_medians
from gsqflow.portions import OUTPUT_DIRECTIONS

LARGEST_TOKEN = 4.0  # in medians; an attention sink would otherwise be all of `G`
HALF_TRUSTED_TOKENS = 1024  # directions from so few are half noise, and count half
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


def sketch(inputs: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    """Return the sketch of `[windows, tokens, width]` inputs and the outputs' gradient.

    Those of several batches add up.
    """
    lengths = torch.linalg.vector_norm(inputs, dim=-1, dtype=torch.float32)
    sizes = lengths * torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32)
    limits = (LARGEST_TOKEN * window_medians(sizes) / sizes.clamp_min(EPSILON)).clamp_max(1)
    rows = (gradient * (lengths * limits).unsqueeze(-1).to(gradient.dtype)).flatten(0, 1)
    outputs = rows.shape[1]
    projected = rows @ _signs(outputs, rows.dtype).to(rows.device)
    return {
        "product": (rows.T @ projected).float(),  # of `G` and the signs
        "core": projected.float().T @ projected.float(),  # with the signs on both sides
        "diagonal": rows.square().sum(0, dtype=torch.float32),
    }


def output_costs(parts: Mapping[str, Tensor], tokens: int) -> OutputCosts | None:
    """Return what a sketch of so many tokens shows, or None if no logit depends on the outputs."""
    if not (scale := parts["diagonal"].mean()) > 0:
        return None
    core = parts["core"] / scale
    core.diagonal().add_(RIDGE * core.diagonal().mean() + EPSILON)
    root = torch.linalg.cholesky(core, upper=True)
    directions = torch.linalg.solve_triangular(root, parts["product"], upper=True, left=False)
    trust = tokens / (tokens + HALF_TRUSTED_TOKENS)
    return OutputCosts(directions.contiguous() * trust**0.5 / scale, parts["diagonal"] / scale)


@lru_cache(maxsize=8)
def _signs(outputs: int, dtype: torch.dtype) -> Tensor:
    """They are kept on the host, or they would outlast the job on its GPU."""
    shape = outputs, min(outputs, OUTPUT_DIRECTIONS)
    bits = torch.randint(2, shape, generator=torch.Generator().manual_seed(0))
    return (2 * bits - 1).to(dtype)
