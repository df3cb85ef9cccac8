"""Whether a rewritten model predicts what its original does."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.models.block_model import BlockModel

# Rounding the rewritten weights may cost this KL, or else so many times what it costs to run the
# original in bfloat16. That is far more in a model whose routers often nearly tie.
NEGLIGIBLE_KL, TIMES_THE_NOISE = 1e-3, 2
POSITIONS_PER_SLICE = 128  # bounds the logits


@dataclass(frozen=True)
class Proof:
    kl: float  # of the rewritten model from the original; infinite if it doesn't run
    limit: float

    @property
    def holds(self) -> bool:
        return self.kl <= self.limit


@torch.no_grad()
def prove(original: BlockModel, rewritten: BlockModel, windows: Tensor) -> Proof:
    """Compare the two models' predictions in float32, holding one block at a time."""
    expected = original.final_hidden(windows)
    try:
        kl = _kl(original, expected, rewritten, rewritten.final_hidden(windows))
    except GsqflowError as error:  # as for a tensor that has no role, and so kept its shape
        logger.warning("The rewritten model doesn't load: %s", error)
        return Proof(math.inf, NEGLIGIBLE_KL)
    if kl <= NEGLIGIBLE_KL:
        return Proof(kl, NEGLIGIBLE_KL)
    noise = _kl(original, expected, original, original.final_hidden(windows, dtype=torch.bfloat16))
    limit = TIMES_THE_NOISE * noise if math.isfinite(noise) else 0
    return Proof(kl, max(NEGLIGIBLE_KL, limit))


def _kl(original: BlockModel, expected: Tensor, other: BlockModel, actual: Tensor) -> float:
    """Return the mean KL of the predictions from two models' final hidden states."""
    slices = (
        states.flatten(0, 1)[None].split(POSITIONS_PER_SLICE, 1) for states in (expected, actual)
    )
    total = 0.0
    with original.head(), other.head():
        for theirs, ours in zip(*slices, strict=True):
            wanted, got = (
                original.logits(theirs).log_softmax(-1),
                other.logits(ours).log_softmax(-1),
            )
            total += float((wanted.exp() * (wanted - got)).sum())
    return total / expected.shape[:2].numel() if math.isfinite(total) else math.inf
