"""Perplexity, KL and top-1 agreement of a quantized model against its original."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gsqflow.device import windows_per_round
from gsqflow.errors import GsqflowError
from gsqflow.models.adapter import BlockModel

POSITIONS_PER_SLICE = 128  # bounds the logits, which are far wider than the hidden states
LARGEST_LOSS = 700  # of a ruined model, whose perplexity would otherwise overflow


@torch.no_grad()
def score(
    quantized: BlockModel,
    original: BlockModel,
    windows: Tensor,
    report: Callable[[int, int], None],
    depth: int | None = None,
) -> dict[str, float]:
    """With `depth`, both models are cut short after so many blocks."""
    count, length = windows.shape
    totals = torch.zeros(4, dtype=torch.float64)
    scored = 0
    # A round holds both models' states.
    for tokens in windows.split(windows_per_round(length, 2 * original.width, original.device)):
        actual, expected = (model.final_hidden(tokens, depth) for model in (quantized, original))
        with quantized.head(), original.head():
            for row, window in enumerate(tokens.to(original.device)):
                for start in range(0, length, POSITIONS_PER_SLICE):
                    stop = start + POSITIONS_PER_SLICE
                    totals += _compare(
                        quantized.logits(actual[row : row + 1, start:stop])[0],
                        original.logits(expected[row : row + 1, start:stop])[0],
                        window[start + 1 : stop + 1],
                    )
                scored += 1
                report(scored, count)
    if not totals.isfinite().all():
        raise GsqflowError("The logits on the evaluation text hold NaN or infinite values.")
    loss, base_loss, divergence, agreements = totals.tolist()
    return {
        "perplexity": math.exp(min(loss / (count * (length - 1)), LARGEST_LOSS)),
        "base_perplexity": math.exp(min(base_loss / (count * (length - 1)), LARGEST_LOSS)),
        "kl": divergence / (count * length),
        "top1_agreement": agreements / (count * length),
    }


@torch.no_grad()
def divergences(model: BlockModel, original: Tensor, others: Sequence[Tensor]) -> list[float]:
    """Return the mean KL that each of `others` causes in place of the last block's `original`."""
    totals = torch.zeros(len(others), dtype=torch.float64, device=model.device)
    with model.head():
        rows = (each.flatten(0, 1).split(POSITIONS_PER_SLICE) for each in (original, *others))
        for own, *changed in zip(*rows, strict=True):
            expected = model.logits(own[None]).log_softmax(-1)
            probabilities = expected.exp()
            for number, hidden in enumerate(changed):
                actual = model.logits(hidden[None]).log_softmax(-1)
                totals[number] += actual.neg_().add_(expected).mul_(probabilities).sum(-1).sum()
    return (totals / original.shape[:2].numel()).tolist()


def _compare(logits: Tensor, base_logits: Tensor, following: Tensor) -> Tensor:
    """Return sums over positions. A window's last position has no following token."""
    actual, expected = logits.log_softmax(-1), base_logits.log_softmax(-1)
    positions = torch.arange(len(following), device=following.device)
    sums = [
        -actual[positions, following].sum(),
        -expected[positions, following].sum(),
        (expected - actual).mul_(expected.exp()).sum(-1).sum(),
        (actual.argmax(-1) == expected.argmax(-1)).sum(),
    ]
    return torch.stack([value.double() for value in sums]).cpu()
