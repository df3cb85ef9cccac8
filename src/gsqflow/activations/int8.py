"""Activations as a byte each, with a bfloat16 scale for each run of a token's channels."""

import math

import torch
from torch import Tensor

RUN = 32  # short, so that a very loud channel costs few others their precision
_LARGEST = 127


def row_bytes(width: int) -> int:
    """Return the bytes of one token: its codes, and then its scales."""
    return width + 2 * width // math.gcd(width, RUN)


def encode(values: Tensor) -> Tensor:
    runs = values.float().unflatten(-1, (-1, math.gcd(values.shape[-1], RUN)))
    scales = (runs.abs().amax(-1, keepdim=True) / _LARGEST).bfloat16()
    steps = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
    codes = (runs / steps).round_().clamp_(-_LARGEST, _LARGEST).to(torch.int8)
    return torch.cat([part.flatten(-2).view(torch.uint8) for part in (codes, scales)], -1)


def decode(stored: Tensor, width: int) -> Tensor:
    codes = stored[..., :width].view(torch.int8).unflatten(-1, (-1, math.gcd(width, RUN)))
    scales = stored[..., width:].contiguous().view(torch.bfloat16)
    return (codes * scales.float().unsqueeze(-1)).flatten(-2)
