"""Rounding trained weights to the type in which they are stored, without undoing the training."""

import torch
from torch import Tensor

CHUNK = 1 << 22
GOLDEN_RATIO = 2654435769  # 2^32 over it: its multiples spread evenly over the 32-bit numbers


def round_without_bias(values: Tensor, dtype: torch.dtype, first: int = 0) -> None:
    """Round flat float32 values in place, each up or down with a chance that keeps its mean.

    A fine-tune moves most weights by less than half of bfloat16's spacing, so rounding to nearest
    would take them back to where they began. The chances go by a value's place, counted from
    `first`, so that it doesn't matter which process holds it.
    """
    if dtype == torch.float32:
        return
    for start in range(0, len(values), CHUNK):
        part = values[start : start + CHUNK]
        nearest = part.to(dtype)
        away = torch.where(part > nearest, torch.inf, -torch.inf).to(dtype)
        other = torch.nextafter(nearest, away).float()
        places = torch.arange(len(part), device=part.device) + (first + start)
        dither = (places * GOLDEN_RATIO & 0xFFFFFFFF) / 2**32
        part.copy_(torch.where(dither < (part - nearest) / (other - nearest), other, nearest))
