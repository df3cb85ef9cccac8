"""The interface through which methods, stages and exports use a weight format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from gsqflow.formats.bit_fields import read_half
from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Grid
from gsqflow.formats.packing import pack_weight
from gsqflow.formats.scaling import Scaling, divisors
from gsqflow.formats.table import GgufType
from gsqflow.formats.weight import QuantizedWeight

Weight = TypeVar("Weight")


class WeightFormat(ABC, Generic[Weight]):
    """How one matrix is stored. A weight dequantizes itself, since stored layers name no format."""

    @abstractmethod
    def pack(self, weight: Weight) -> dict[str, Tensor]:
        """Return the tensors of a packed layer, by their names below the linear's."""

    @abstractmethod
    def size(self, weight: Weight) -> int:
        """Return the bytes that the matrix takes in an export."""

    def least_size(self, weight: Weight) -> int:
        """Return the size if no bit were wasted on a grid that doesn't fill its stored width."""
        return self.size(weight)

    @abstractmethod
    def describe(self, weight: Weight) -> dict[str, Any]:
        """Return what `gsqflow inspect` shows."""


@dataclass(frozen=True)
class CodeFormat(WeightFormat[QuantizedWeight]):
    """A format of codes and scales, which GPTQ can find and GSQ can train."""

    grid: Grid
    group_size: int  # weights that share a stored scale
    dtype: torch.dtype  # of the stored scales
    signed: bool = True  # whether a scale may be negative

    TRAINS_BIASES: ClassVar[bool] = False  # if not, any minimums grow and shrink with the scales

    def round_under(self, weight: Tensor, given: QuantizedWeight) -> QuantizedWeight:
        """Round to nearest under the scales of `given`."""
        steps, offsets = divisors(given.fine_scales).unsqueeze(-1), given.offsets
        values = weight.reshape(*steps.shape[:-1], -1)
        values = values if offsets is None else values - offsets.unsqueeze(-1)
        codes = self.grid.nearest((values / steps).view(weight.shape))
        return replace(given, codes=codes.to(torch.int8))

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return pack_weight(weight, self.grid)

    def describe(self, weight: QuantizedWeight) -> dict[str, Any]:
        counts = {
            str(code): int((weight.codes == code).count_nonzero()) for code in self.grid.codes
        }
        return {
            "shape": list(weight.shape),
            "negative_scale_share": float((weight.fine_scales < 0).float().mean()),
            "histogram": counts,
        }


class FittedFormat(CodeFormat):
    """A format whose sub-blocks GPTQ takes in turn, fitting each one's scale and minimum."""

    @property
    @abstractmethod
    def scaling(self) -> Scaling: ...

    def block_scales(self, weight: Tensor, importance: Tensor) -> Tensor:
        """Return `[sub-blocks of a row, 2, rows]`: the `d` and `dmin` of each one's block."""
        size = self.scaling.sub_block
        values, per_block = weight.T.reshape(-1, size, len(weight)), self.group_size // size
        return self.scaling.block_scales(self.grid, values, importance.view(-1, size), per_block)


@dataclass(frozen=True, kw_only=True)
class GgufFormat(FittedFormat):
    """One of llama.cpp's types. It has a subclass of this, and a row in the table."""

    gguf_type: GgufType

    SCALING: ClassVar[Scaling] = Scaling()

    @classmethod
    def own_grid(cls) -> Grid | None:
        """Return the type's grid, unless that is the uniform one of its bits."""
        return None

    @abstractmethod
    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        """Return a block's fields in order. They have a row for each block, as `blocks` does."""

    @abstractmethod
    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        """Read `[blocks, bytes]`, giving a row for each block."""

    @property
    def scaling(self) -> Scaling:
        return self.SCALING

    def size(self, weight: QuantizedWeight) -> int:
        return self.gguf_type.bytes_for(weight.codes.numel())

    def encode(self, weight: QuantizedWeight) -> Tensor:
        """Return `[rows, bytes]`."""
        chunks = cache_sized(len(weight.codes), weight.codes.device, weight.shape[1] // 8)
        return torch.cat([self._encode_rows(weight.rows(rows)) for rows in chunks])

    def decode(self, data: Tensor) -> QuantizedWeight:
        """Read `[rows, bytes]`."""
        blocks = self.decode_blocks(data.reshape(-1, self.gguf_type.size))
        return blocks.map(lambda part: part.reshape(len(data), -1))

    def stored_sub_scales(self, blocks: QuantizedWeight) -> Tensor:
        """Return the sub-blocks' scales as a file holds them. Evenly spaced codes' are all one."""
        assert self.SCALING.sub_scales
        ones = torch.ones_like(blocks.codes[:, :: self.SCALING.sub_block])
        scales = ones if blocks.multipliers is None else blocks.multipliers
        return self.SCALING.sub_scales.indices(scales)

    def with_sub_scales(self, codes: Tensor, d: Tensor, scales: Tensor) -> QuantizedWeight:
        """Return blocks, given the bytes of `d` and the sub-blocks' scales as a file holds them."""
        assert self.SCALING.sub_scales
        return QuantizedWeight(codes, read_half(d), self.SCALING.sub_scales.at(scales))

    def _encode_rows(self, weight: QuantizedWeight) -> Tensor:
        """Encode rows, in which a group of several blocks gives its scale to each."""
        count = weight.codes.numel() // self.group_size
        scales = weight.scales.half().repeat_interleave(count // weight.scales.numel(), -1)
        blocks = replace(weight, scales=scales).map(lambda part: part.reshape(count, -1))
        fields = [field.view(torch.uint8) for field in self.encode_blocks(blocks)]
        return torch.cat(fields, 1).view(len(weight.codes), -1)

    def dequantize(self, data: Tensor) -> Tensor:
        """Return the float32 weights of `[rows, bytes]`. The library then checks our exports."""
        return library_dequantize(data, self.gguf_type.number)


def library_dequantize(data: Tensor, type_number: int) -> Tensor:
    values = quants.dequantize(data.numpy(), GGMLQuantizationType(type_number))
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
