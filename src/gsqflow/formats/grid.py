"""The integer grids, and weights written as `scale * code`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.formats.widths import Width, grid_codes

# The least magnitude that float16, bfloat16 and float32 all hold.
SMALLEST_SCALE = 2.0**-24
LIFT = 2  # from a 2-bit code to one that counts from 0
BLOCK_PARTS = ("multipliers", "mins", "min_scales")


@dataclass(frozen=True)
class Grid:
    """The codes of a width. From 2 bits on it is lopsided, so the sign of a scale matters."""

    bits: Width  # 1, "ternary", 2, 3 or 4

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
    scales: Tensor  # as stored, [outputs, groups]
    # In a K-quant, each 16 weights have an integer that multiplies their group's scale.
    multipliers: Tensor | None = None
    # Another tool's Q2_K counts codes from 0, and subtracts `min_scales` times integer `mins`.
    mins: Tensor | None = None
    min_scales: Tensor | None = None

    def parts(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    @property
    def fine_scales(self) -> Tensor:
        """What multiplies the codes, in float32."""
        if self.multipliers is None:
            return self.scales.float()
        return scale_groups(self.multipliers.float(), self.scales.float())

    @property
    def floors(self) -> Tensor | None:
        if self.mins is None or self.min_scales is None:
            return None
        return scale_groups(self.mins.float(), self.min_scales.float())

    def dequantize(self) -> Tensor:
        if (floors := self.floors) is None:
            return scale_groups(self.codes.float(), self.fine_scales)
        raised = scale_groups(self.codes.float() + LIFT, self.fine_scales)
        return (raised.view(*floors.shape, -1) - floors.unsqueeze(-1)).view_as(raised)


def scale_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each contiguous group of a row by its scale."""
    return (values.reshape(*scales.shape, -1) * scales.unsqueeze(-1)).view(values.shape)


def storable_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the type they are stored in, keeping them away from zero."""
    magnitude = scales.abs().clamp(SMALLEST_SCALE, torch.finfo(dtype).max)
    return magnitude.copysign(scales).to(dtype)
