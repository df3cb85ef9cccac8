"""A matrix as integer codes and the scales that multiply them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# The least magnitude that float16, bfloat16 and float32 all hold.
SMALLEST_SCALE = 2.0**-24
OPTIONAL_PARTS = ("multipliers", "mins", "min_scales", "lift")
USUAL_LIFT = 2  # stored weights that have minimums and no `lift` have this one


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is `scale * multiplier * code`. With minimums it is
    `scale * multiplier * (code + lift) - min_scale * min`.

    A code is a level itself and never an index into a table, so any format's weights can be
    dequantized without knowing the format.
    """

    codes: Tensor  # int8, [outputs, inputs]
    scales: Tensor  # as stored, [outputs, groups]
    multipliers: Tensor | None = None  # an integer for each sub-block of a group
    mins: Tensor | None = None  # likewise
    min_scales: Tensor | None = None  # [outputs, groups]
    lift: Tensor | None = None  # one integer, which makes the lowest code zero

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def fine_scales(self) -> Tensor:
        """What multiplies the codes, in float32."""
        if self.multipliers is None:
            return self.scales.float()
        return scale_groups(self.multipliers.float(), self.scales.float())

    @property
    def floors(self) -> Tensor | None:
        """What is subtracted from each sub-block, if it has a minimum."""
        if self.mins is None or self.min_scales is None:
            return None
        return scale_groups(self.mins.float(), self.min_scales.float())

    @property
    def code_lift(self) -> Tensor | int:
        return USUAL_LIFT if self.lift is None else self.lift

    def dequantize(self) -> Tensor:
        if (floors := self.floors) is None:
            return scale_groups(self.codes.float(), self.fine_scales)
        raised = scale_groups(self.codes.float() + self.code_lift, self.fine_scales)
        return (raised.view(*floors.shape, -1) - floors.unsqueeze(-1)).view_as(raised)

    def parameters(self, linear: str) -> dict[str, Tensor]:
        return {f"{linear}.weight": self.dequantize()}

    def parts(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def flips(self, initial: Self) -> list[Tensor]:
        return [self.codes != initial.codes]


def scale_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each contiguous group of a row by its scale."""
    return (values.reshape(*scales.shape, -1) * scales.unsqueeze(-1)).view(values.shape)


def storable_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to the type they are stored in, keeping them away from zero."""
    magnitude = scales.abs().clamp(SMALLEST_SCALE, torch.finfo(dtype).max)
    return magnitude.copysign(scales).to(dtype)
