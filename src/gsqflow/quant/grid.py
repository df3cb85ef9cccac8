"""The integer grids, and weights written as `scale * code`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.widths import grid_codes

# The least magnitude that float16, bfloat16 and float32 all hold.
SMALLEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Grid:
    """The codes of a width. From 2 bits on it is lopsided, so the sign of a scale matters."""

    bits: int | str  # 1, "ternary", 2, 3 or 4

    @property
    def codes(self) -> range:
        return grid_codes(self.bits)

    @property
    def low(self) -> int:
        return self.codes[0]

    @property
    def high(self) -> int:
        return self.codes[-1]

    @property
    def is_symmetric(self) -> bool:
        return self.low == -self.high

    def nearest(self, values: Tensor) -> Tensor:
        if self.bits == 1:
            return torch.where(values < 0, -1.0, 1.0).to(values.dtype)
        return values.round().clamp_(self.low, self.high)

    def confine(self, values: Tensor) -> Tensor:
        """Clamp in place to half a step beyond the grid's ends."""
        return values.clamp_(self.low - self.codes.step / 2, self.high + self.codes.step / 2)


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
