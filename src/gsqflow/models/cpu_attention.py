"""Attention in bfloat16 on a CPU, where torch's fused kernel gains nothing from that type.

A window goes through plain matmuls, a band of queries at a time, in under half the time.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

BAND = 128  # queries, which skip all keys after the last of them
LENGTHS = range(BAND, 2048 + 1)  # longer windows would keep too many scores for the gradient


def quick_attention(hidden: Tensor) -> AbstractContextManager[object]:
    """Return a context in which attention over `hidden` takes a quicker way, if there is one."""
    length = hidden.shape[1]
    applies = (
        hidden.is_cpu and torch.is_autocast_enabled("cpu") and (length == 1 or length in LENGTHS)
    )
    if not applies or torch.compiler.is_compiling():
        return nullcontext()
    # A TorchFunctionMode would slow down every other operation, which adds up in generation.
    return patch.object(torch.nn.functional, "scaled_dot_product_attention", _attention)


def banded_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Compute causal attention in bfloat16, a band of queries at a time.

    All tensors are `[batch, heads, length, width]`, and heads of queries may share their keys.
    """
    (batch, heads, length, width), groups = queries.shape, keys.shape[1]
    queries = (queries * (scale or width**-0.5)).bfloat16()
    keys, values = keys.bfloat16().contiguous(), values.bfloat16().contiguous()
    mask, outputs = queries.new_full((length, length), -torch.inf).triu_(1), []
    for start in range(0, length, BAND):
        stop = min(start + BAND, length)
        band = queries[:, :, start:stop].reshape(batch, groups, -1, width)
        scores = (band @ keys[:, :, :stop].mT).view(batch, heads, -1, stop)
        probabilities = (scores + mask[start:stop, :stop]).softmax(-1).view(batch, groups, -1, stop)
        outputs.append((probabilities @ values[:, :, :stop]).view(batch, heads, stop - start, -1))
    return torch.cat(outputs, 2)


def _attention(*args: Any, **options: Any) -> Tensor:
    has_more = options.get("attn_mask") is not None or options.get("dropout_p")
    if len(args) != 3 or has_more:
        return scaled_dot_product_attention(*args, **options)
    (queries, keys, values), scale = args, options.get("scale")
    if options.get("is_causal") and queries.shape[2] == keys.shape[2]:
        return banded_attention(queries, keys, values, scale)
    if not options.get("is_causal") and queries.shape[2] == 1:
        # As the queries of one head, those that share their keys have them read once.
        grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
        outputs = scaled_dot_product_attention(grouped, keys, values, scale=scale)
        return outputs.reshape(*queries.shape[:3], -1)
    return scaled_dot_product_attention(*args, **options)
