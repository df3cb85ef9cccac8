"""How much each token counts, in a Hessian and in a block's loss.

A token's share says what an error of some percent in it costs, and is 1 on average. Half of it is
the same for all tokens, and half is the token's part of the whole model's Fisher information.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gsqflow.activations.power import EPSILON

# One layer's `[windows, tokens]`, for its output and under the first reader of each distinct input.
Shares = Mapping[str, Tensor]
BLOCK_OUTPUT = "block_output"
FISHER_FRACTION = 0.5  # the gradients of a short text are too noisy to go by alone


def window_medians(values: Tensor) -> Tensor:
    """Take them along the last dimension. torch's own median has no deterministic form on a GPU."""
    middle = values.shape[-1] // 2
    return values.sort(-1).values[..., middle : middle + 1]


def relative_sizes(vectors: Tensor) -> Tensor:
    """Return the squared lengths of `[..., tokens, width]`, in medians of their window.

    Short vectors count as of median length, so that dividing by this never magnifies one.
    """
    squares = torch.linalg.vector_norm(vectors, dim=-1, dtype=torch.float32).square()
    return (squares / window_medians(squares).clamp_min(EPSILON)).clamp_min(1)


def as_shares(information: Tensor) -> Tensor:
    """Turn each token's Fisher information into its share."""
    relative = (information / information.mean()).nan_to_num(1)  # where no logit depends on any
    return 1 - FISHER_FRACTION + FISHER_FRACTION * relative


def shares_at(shares: Shares, place: str, windows: Sequence[int]) -> Tensor | None:
    """Return the shares of some windows' tokens, or None where all count alike."""
    return shares[place][list(windows)].float() if place in shares else None


def larger_sizes(quantized: Tensor, original: Tensor) -> Tensor:
    """Return each token's `relative_sizes` in the stream where that is the greater.

    Rounding can give a token an attention sink or take one away. No linear can repair that, and the
    difference between the streams would swamp those of all other tokens.
    """
    return relative_sizes(quantized).maximum(relative_sizes(original))


def token_weights(inputs: Tensor, shares: Tensor | None) -> Tensor:
    """Return the factors by which `[..., tokens, width]` inputs get their shares of a Hessian.

    An attention sink is a thousand times as long as other tokens, and would otherwise be all of it.
    """
    return ((1 if shares is None else shares) / relative_sizes(inputs)).sqrt().view(-1, 1)
