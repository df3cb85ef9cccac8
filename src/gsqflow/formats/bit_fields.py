"""The fields of GGUF's blocks as bytes, and back."""

import torch
from torch import Tensor


def join_bits(values: Tensor, bits: int, run: int) -> Tensor:
    """Pack each block's values. Of `8 / bits` runs in a row, a byte holds one value of each."""
    runs = values.to(torch.uint8).reshape(len(values), -1, 8 // bits, run)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(1)
    return (runs << shifts).sum(2, dtype=torch.uint8).flatten(1)


def split_bits(data: Tensor, bits: int, run: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(1)
    runs = data.reshape(len(data), -1, 1, run) >> shifts
    return (runs & ((1 << bits) - 1)).flatten(1).to(torch.int8)


def read_half(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16)
