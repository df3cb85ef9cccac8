"""A matrix as integer codes and the scales that multiply them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# The least magnitude that float16, bfloat16 and float32 all hold.
SMALLEST_SCALE = 2.0**-24
OPTIONAL_PARTS = ("multipliers", "mins", "min_scales", "lift")
DEFAULT_CODE_OFFSET = 2  # of stored weights that have minimums and no `lift`


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is `scale * multiplier * (code + lift) - min_scale * min`, less any absent parts.

    A code is a level itself and never an index into a table, so any format's weights can be
    dequantized without knowing the format. The fields are named as they are stored.
    """

    codes: Tensor  # int8, [outputs, inputs]
    scales: Tensor  # [outputs, groups]: GGUF's `d`
    multipliers: Tensor | None = None  # [outputs, sub-blocks]: GGUF's small integer `scales`
    mins: Tensor | None = None  # likewise; without them, `min_scales` are the minimums
    min_scales: Tensor | None = None  # [outputs, groups]: GGUF's `dmin`
    lift: Tensor | None = None  # the codes' offset: one for all, or one for each sub-block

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
    def minimums(self) -> Tensor | None:
        """What is subtracted from each sub-block, if it has a minimum."""
        if self.min_scales is None:
            return None
        if self.mins is None:
            return self.min_scales.float()
        return scale_groups(self.mins.float(), self.min_scales.float())

    @property
    def code_offset(self) -> Tensor | int:
        """What is added to the codes before they are scaled."""
        if self.lift is not None:
            return self.lift
        return 0 if self.min_scales is None else DEFAULT_CODE_OFFSET

    @property
    def offsets(self) -> Tensor | None:
        """What a code of zero stands for in each sub-block, unless that is zero throughout."""
        if (minimums := self.minimums) is not None:
            return self.code_offset * self.fine_scales - minimums
        return None if self.lift is None else self.lift * self.fine_scales

    def dequantize(self) -> Tensor:
        scales, minimums = self.fine_scales, self.minimums
        if minimums is None and self.lift is None:
            return scale_groups(self.codes, scales)  # a gradient then keeps only the small codes
        # In llama.cpp's order, so that the rounding is the same.
        offset = self.code_offset
        offset = offset.unsqueeze(-1) if isinstance(offset, Tensor) else offset
        values = (self.codes.reshape(*scales.shape, -1).float() + offset) * scales.unsqueeze(-1)
        return (values if minimums is None else values - minimums.unsqueeze(-1)).view(self.shape)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Slice or reshape all parts alike. A single number is copied, as files can't share one."""
        parts = self.parts().items()
        return type(self)(**{n: change(part) if part.ndim else part.clone() for n, part in parts})

    def to(self, device: torch.device) -> Self:
        return type(self)(**{name: part.to(device) for name, part in self.parts().items()})

    def rows(self, index: slice | int) -> Self:
        """Return a copy of some rows, or of some matrices of a stack."""
        return self.map(lambda part: part[index].clone(memory_format=torch.contiguous_format))

    @classmethod
    def joined(cls, weights: Sequence[Self], dim: int = 0) -> Self:
        parts = {name: [weight.parts()[name] for weight in weights] for name in weights[0].parts()}
        return cls(**{n: torch.cat(p, dim) if p[0].ndim else p[0] for n, p in parts.items()})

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
