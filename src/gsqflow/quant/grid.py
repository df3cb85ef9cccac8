"""The integer grids, and weights written as `scale * code`."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The least magnitude that float16, bfloat16 and float32 all hold.
SMALLEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Grid:
    """The signed integers of `bits` bits. It is lopsided, so the sign of a scale matters."""

    bits: int

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def high(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def nearest(self, values: Tensor) -> Tensor:
        return values.round().clamp_(self.low, self.high)


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor  # int8, [outputs, inputs]
    scales: Tensor  # in the model's type, [outputs, groups]

    def dequantize(self) -> Tensor:
        return scale_groups(self.codes.float(), self.scales.float())


def scale_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each contiguous group of a row by its scale."""
    return (values.reshape(*scales.shape, -1) * scales.unsqueeze(-1)).view(values.shape)


def storable_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the type they are stored in, keeping them away from zero."""
    magnitude = scales.abs().clamp(SMALLEST_SCALE, torch.finfo(dtype).max)
    return magnitude.copysign(scales).to(dtype)
