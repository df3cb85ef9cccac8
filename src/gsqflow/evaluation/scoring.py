"""Perplexity, KL and top-1 agreement of a quantized model against its original."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.device import windows_per_round
from gsqflow.errors import GsqflowError
from gsqflow.models.block_model import BlockModel

POSITIONS_PER_SLICE = 128  # bounds the logits, which are far wider than the hidden states
LARGEST_LOSS = 700  # of a ruined model, whose perplexity would otherwise overflow


@torch.no_grad()
def score(
    quantized: BlockModel,
    original: BlockModel,
    windows: Tensor,
    report: Callable[[int, int], None],
    depth: int | None = None,
    scored: Tensor | None = None,
) -> dict[str, Any]:
    """With `depth`, both models are cut short after so many blocks.

    `scored` marks the positions that count, by default all.
    """
    count, length = windows.shape
    marks = torch.ones(count, length, dtype=torch.bool) if scored is None else scored.cpu()
    found: list[Tensor] = []  # for each window, a row for each measure of `_compare`
    # A round holds both models' states.
    for tokens in windows.split(windows_per_round(length, 2 * original.width, original.device)):
        actual, expected = (model.final_hidden(tokens, depth) for model in (quantized, original))
        with quantized.head(), original.head():
            for row, following in enumerate(tokens.to(original.device).roll(-1, 1)):
                measures = torch.zeros(4, length, dtype=torch.float64)
                places = marks[len(found)].nonzero()[:, 0]
                for part in places.split(POSITIONS_PER_SLICE) if len(places) else ():
                    own = part.to(original.device)
                    measures[:, part] = _compare(
                        quantized.logits(actual[row, own][None])[0],
                        original.logits(expected[row, own][None])[0],
                        following[own],
                    )
                found.append(measures)
                report(len(found), count)
    return _summary(torch.stack(found, 1), marks)


def _summary(measures: Tensor, marks: Tensor) -> dict[str, Any]:
    if not measures.isfinite().all():
        raise GsqflowError("The logits on the evaluation text hold NaN or infinite values.")
    losses, base_losses, kls, agreements = measures

    def perplexity(own: Tensor) -> float:
        """A window's last position has no following token."""
        mean = float(own[:, :-1].sum()) / max(1, int(marks[:, :-1].sum()))
        return math.exp(min(mean, LARGEST_LOSS))

    high, highest = np.percentile(kls[marks].numpy(), [99, 99.9]).tolist()
    return {
        "perplexity": perplexity(losses),
        "base_perplexity": perplexity(base_losses),
        "kl": float(kls[marks].mean()),
        "kl_stderr": _standard_error(kls.sum(1), marks.sum(1)),
        "kl_p99": high,
        "kl_p999": highest,
        "top1_agreement": float(agreements[marks].mean()),
        "tokens": int(marks.sum()),
    }


def _standard_error(sums: Tensor, counts: Tensor) -> float | None:
    """That of the mean, by windows: the tokens of one window are alike, and so no fair sample."""
    if (windows := int(counts.count_nonzero())) < 2:
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    return math.sqrt(windows / (windows - 1) * residuals.square().sum()) / int(counts.sum())


def _compare(logits: Tensor, base_logits: Tensor, following: Tensor) -> Tensor:
    """Return for each position both models' losses, the KL, and whether the likeliest agree."""
    actual, expected = logits.log_softmax(-1), base_logits.log_softmax(-1)
    positions = torch.arange(len(following), device=following.device)
    rows = [
        -actual[positions, following],
        -expected[positions, following],
        (expected - actual).mul_(expected.exp()).sum(-1),
        actual.argmax(-1) == expected.argmax(-1),
    ]
    return torch.stack([row.double() for row in rows]).cpu()
