"""Perplexity, KL and top-1 agreement of a quantized model against its original."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.device import precision, windows_per_round
from gsqflow.errors import GsqflowError
from gsqflow.formats.chunks import cache_sized
from gsqflow.models.block_model import BlockModel
from gsqflow.models.patching import with_parameters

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
    dtype: torch.dtype = torch.float32,
) -> dict[str, Any]:
    """Compare the two models' predictions on the windows.

    With `depth`, both are cut short after so many blocks. `scored` is a mask of the positions
    that count, by default all. `dtype` is that of the matmuls.
    """
    count, length = windows.shape
    mask = torch.ones(count, length, dtype=torch.bool) if scored is None else scored.cpu()
    by_window: list[Tensor] = []  # for each window, a row for each measure of `_compare`
    # A round holds both models' states.
    rounds = windows.split(windows_per_round(length, 2 * original.width, original.device))
    with quantized.keeping_tied_table(), original.keeping_tied_table():
        for tokens in rounds:
            actual = quantized.final_hidden(tokens, depth, dtype)
            expected = original.final_hidden(tokens, depth, dtype)
            with _head(quantized, dtype), _head(original, dtype):
                for row, labels in enumerate(tokens.to(original.device).roll(-1, 1)):
                    measures = torch.zeros(4, length, dtype=torch.float64)
                    positions = mask[len(by_window)].nonzero()[:, 0]
                    for part in positions.split(POSITIONS_PER_SLICE) if len(positions) else ():
                        on_device = part.to(original.device)
                        measures[:, part] = _compare_in_chunks(
                            quantized.logits(actual[row, on_device][None])[0],
                            original.logits(expected[row, on_device][None])[0],
                            labels[on_device],
                        )
                    by_window.append(measures)
                    report(len(by_window), count)
    return _summary(torch.stack(by_window, 1), mask)


@contextmanager
def _head(model: BlockModel, dtype: torch.dtype) -> Iterator[None]:
    """Hold the head in `dtype`, to which autocast would otherwise cast it for each slice."""
    head = model.head_module
    with model.head():
        weight = head.get_parameter("weight")
        cast = {} if model.keeps_type(head, dtype) else {"weight": weight.to(dtype)}
        with with_parameters(head, cast), precision(model.device, dtype):
            yield


def _summary(measures: Tensor, mask: Tensor) -> dict[str, Any]:
    if not measures.isfinite().all():
        raise GsqflowError("The logits on the evaluation text hold NaN or infinite values.")
    losses, base_losses, kls, agreements = measures

    def perplexity(name: str, token_losses: Tensor) -> dict[str, float | None]:
        sums, counts = token_losses[:, :-1].sum(1), mask[:, :-1].sum(1)  # the last has no label
        value = math.exp(min(float(sums.sum()) / max(1, int(counts.sum())), LARGEST_LOSS))
        error = standard_error(sums, counts)  # of its logarithm, and so a relative one
        return {name: value, f"{name}_stderr": error and value * error}

    high, highest = np.percentile(kls[mask].numpy(), [99, 99.9]).tolist()
    return {
        **perplexity("perplexity", losses),
        **perplexity("base_perplexity", base_losses),
        "kl": float(kls[mask].mean()),
        "kl_stderr": standard_error(kls.sum(1), mask.sum(1)),
        "kl_p99": high,
        "kl_p999": highest,
        "top1_agreement": float(agreements[mask].mean()),
        "top1_agreement_stderr": standard_error(agreements.sum(1), mask.sum(1)),
        "tokens": int(mask.sum()),
    }


def standard_error(sums: Tensor, counts: Tensor) -> float | None:
    """Return the mean's standard error, clustered by window, whose tokens are correlated."""
    if (windows := int(counts.count_nonzero())) < 2:
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    return math.sqrt(windows / (windows - 1) * residuals.square().sum()) / int(counts.sum())


def _compare_in_chunks(logits: Tensor, base_logits: Tensor, labels: Tensor) -> Tensor:
    chunks = cache_sized(len(labels), labels.device, math.ceil(logits.shape[1] / 4))
    compared = [_compare(logits[c].float(), base_logits[c].float(), labels[c]) for c in chunks]
    return torch.cat(compared, 1).cpu()


def _compare(logits: Tensor, base_logits: Tensor, labels: Tensor) -> Tensor:
    """Return for each position both models' losses, the KL, and whether the top tokens agree."""
    actual, expected = logits.log_softmax(-1), base_logits.log_softmax(-1)
    positions = torch.arange(len(labels), device=labels.device)
    rows = [
        -actual[positions, labels],
        -expected[positions, labels],
        (expected - actual).mul_(expected.exp()).sum(-1),
        actual.argmax(-1) == expected.argmax(-1),
    ]
    return torch.stack([row.double() for row in rows])
