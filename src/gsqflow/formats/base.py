"""The interface through which methods, stages and exports use a weight format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from gsqflow.formats.grid import Grid, UniformGrid
from gsqflow.formats.packing import pack_weight
from gsqflow.formats.scale_search import ScaleSearch, group_scales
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
        """The same if no bit were wasted on a grid that doesn't fill its stored width."""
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

    # Whether a group has one scale and nothing else. GPTQ can then search it as the group comes up.
    has_plain_scales: ClassVar[bool] = True

    def search_scales(
        self, weight: Tensor, importance: Tensor, search: ScaleSearch
    ) -> QuantizedWeight:
        """Return all that is stored with the least error, beside codes of zero."""
        scales = group_scales(
            weight, importance, self.grid, self.group_size, self.dtype, self.signed, search
        )
        return QuantizedWeight(torch.zeros_like(weight, dtype=torch.int8), scales)

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return pack_weight(weight, self.grid.stored_bits)

    def describe(self, weight: QuantizedWeight) -> dict[str, Any]:
        counts = {
            str(code): int((weight.codes == code).count_nonzero()) for code in self.grid.codes
        }
        return {
            "shape": list(weight.shape),
            "negative_scale_share": float((weight.fine_scales < 0).float().mean()),
            "histogram": counts,
        }


@dataclass(frozen=True, kw_only=True)
class GgufFormat(CodeFormat):
    """One of llama.cpp's types. It has a subclass of this, and a row in the table."""

    gguf_type: GgufType

    # By default the uniform grid of the type's bits.
    GRID: ClassVar[Grid | None] = None

    @classmethod
    def of(cls, gguf_type: GgufType) -> Self:
        grid = cls.GRID or UniformGrid(gguf_type.bits)
        return cls(grid, gguf_type.block, torch.float16, gguf_type=gguf_type)

    @abstractmethod
    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        """Return a block's fields in order. Each has a row for each block, as both arguments do."""

    @abstractmethod
    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        """The reverse, from `[blocks, bytes]` to a weight with a row for each block."""

    def size(self, weight: QuantizedWeight) -> int:
        return self.gguf_type.bytes_for(weight.codes.numel())

    def encode(self, weight: QuantizedWeight) -> Tensor:
        """Return `[rows, bytes]`. A group of several blocks gives its scale to each."""
        codes = weight.codes.reshape(-1, self.group_size)
        scales = weight.scales.flatten().repeat_interleave(len(codes) // weight.scales.numel())
        parts = self.encode_blocks(codes, scales.half().unsqueeze(1), weight)
        return torch.cat([part.view(torch.uint8) for part in parts], 1).view(len(weight.codes), -1)

    def decode(self, data: Tensor) -> QuantizedWeight:
        """Read `[rows, bytes]`."""
        parts = self.decode_blocks(data.reshape(-1, self.gguf_type.size)).parts()
        return QuantizedWeight(
            **{n: part.reshape(len(data), -1) if part.ndim else part for n, part in parts.items()}
        )

    def dequantize(self, data: Tensor) -> Tensor:
        """Return the float32 weights of `[rows, bytes]`. The library then checks our exports."""
        return library_dequantize(data, self.gguf_type.number)


def library_dequantize(data: Tensor, type_number: int) -> Tensor:
    values = quants.dequantize(data.numpy(), GGMLQuantizationType(type_number))
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
