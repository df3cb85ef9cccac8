"""Which errors in a linear's outputs the whole model minds most.

With `g` the probe's gradient by the outputs, an error `e` in them costs about `e·G·e`, where
`G = mean(‖x‖²·g'g)`. Only within an attention head's queries or keys is `G` far from diagonal. So
it is kept as `[bands, size, size]`, for bands of adjacent outputs that hold whole heads.
"""

import math

import torch
from torch import Tensor

from gsqflow.activations.power import EPSILON
from gsqflow.activations.shares import window_medians
from gsqflow.portions import OUTPUT_BAND

LARGEST_TOKEN = 4.0  # in medians; an attention sink would otherwise be all of `G`
HALF_TRUSTED_TOKENS = 1024  # correlations from so few are half noise, and count half
MOST_TRUST = 0.85  # since other text has other correlations
DAMPING = 0.05  # as for a Hessian
# Where feedback between rows seems to leave more of the cost than this, it only fits the text.
MOST_LEFT = 0.75


def output_moments(inputs: Tensor, gradient: Tensor) -> Tensor:
    """Sum the bands of `G` over `[windows, tokens, width]` inputs and the outputs' gradient."""
    lengths = torch.linalg.vector_norm(inputs, dim=-1, dtype=torch.float32)
    sizes = lengths * torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32)
    limits = (LARGEST_TOKEN * window_medians(sizes) / sizes.clamp_min(EPSILON)).clamp_max(1)
    rows = (gradient * (lengths * limits).unsqueeze(-1).to(gradient.dtype)).flatten(0, 1)
    bands = rows.unflatten(1, (-1, math.gcd(rows.shape[1], OUTPUT_BAND))).transpose(0, 1)
    return (bands.mT @ bands).float()


def output_costs(moments: Tensor, tokens: int) -> Tensor | None:
    """Return the bands of `G`, shrunk and damped, or None if rows can't make up for each other."""
    diagonal = moments.diagonal(dim1=1, dim2=2)
    if not (scale := diagonal.mean()) > 0:  # no logit depends on these outputs
        return None
    trust = min(MOST_TRUST, tokens / (tokens + HALF_TRUSTED_TOKENS))
    costs = (trust * moments / scale).diagonal_scatter(diagonal / scale + DAMPING, dim1=1, dim2=2)
    return costs if cost_left(costs, costs.shape[1]) <= MOST_LEFT else None


def sorted_bands(costs: Tensor, order: Tensor) -> Tensor:
    """Put each band's rows and columns into its own `[bands, size]` order."""
    return costs.take_along_dim(order.unsqueeze(2), 1).take_along_dim(order.unsqueeze(1), 2)


def cost_left(costs: Tensor, tiles: int) -> float:
    """Estimate what fraction of an even error's cost is left by feedback in so many turns."""
    diagonal = costs.diagonal(dim1=1, dim2=2)
    # A row's error costs only what the cheaper rows, which come later, can't make up for.
    factors = torch.linalg.cholesky(sorted_bands(costs, diagonal.argsort(stable=True)))
    least = float(factors.diagonal(dim1=1, dim2=2).square().sum() / diagonal.sum())
    return least + (1 - least) / tiles
