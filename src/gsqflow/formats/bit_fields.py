"""The fields of GGUF's blocks as bytes, and back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def join_bits(values: Tensor, bits: int, run: int) -> Tensor:
    """Pack each block's values. Of `8 / bits` runs in a row, a byte holds one value of each."""
    runs = values.to(torch.uint8).reshape(len(values), -1, 8 // bits, run)
    if bits == run == 1:
        return torch.from_numpy(np.packbits(runs.flatten(1).numpy(), 1, "little"))
    packed = runs[:, :, 0]
    for place in range(1, 8 // bits):
        packed = packed.add(runs[:, :, place], alpha=1 << place * bits)
    return packed.flatten(1)


def split_bits(data: Tensor, bits: int, run: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(1)
    runs = data.reshape(len(data), -1, 1, run) >> shifts
    return (runs & ((1 << bits) - 1)).flatten(1).to(torch.int8)


def join_words(fields: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Pack little-endian words from fields of some bits each, the lowest first.

    A field is `[blocks, words]`, or `[blocks, words, n]` for `n` values in each word.
    """
    words, used = torch.zeros(fields[0][0].shape[:2], dtype=torch.long), 0
    for values, bits in fields:
        for value in values.long().reshape(*words.shape, -1).unbind(-1):
            words, used = words | value << used, used + bits
    return words.unsqueeze(-1).view(torch.uint8)[..., : used // 8].flatten(1)


def split_words(data: Tensor, fields: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Unpack words into fields of `(n, bits)`, each of which comes as `[blocks, words * n]`."""
    length = sum(count * bits for count, bits in fields)
    words = (data.long().reshape(len(data), -1, length // 8) << torch.arange(0, length, 8)).sum(-1)
    values, used = [], 0
    for count, bits in fields:
        shifts = used + bits * torch.arange(count)
        values.append((words.unsqueeze(-1) >> shifts & (1 << bits) - 1).flatten(1))
        used += count * bits
    return values


def read_half(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16)
