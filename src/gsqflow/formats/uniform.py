"""Evenly spaced codes with a float scale for each group: in compressed-tensors, and in GGUF."""

import math
from dataclasses import replace

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from gsqflow.formats.base import CodeFormat, GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.scaling import Scaling
from gsqflow.formats.weight import QuantizedWeight


class Uniform(CodeFormat):
    """Evenly spaced codes of any width and group size."""

    def size(self, weight: QuantizedWeight) -> int:
        return _bytes(weight, self.grid.stored_bits)

    def least_size(self, weight: QuantizedWeight) -> int:
        return _bytes(weight, math.log2(len(self.grid.codes)))


def _bytes(weight: QuantizedWeight, bits: float) -> int:
    biases = 0 if weight.min_scales is None else weight.min_scales.nbytes
    return math.ceil(weight.codes.numel() * bits / 8) + weight.scales.nbytes + biases


class _UnknownToTheLibrary(GgufFormat):
    def dequantize(self, data: Tensor) -> Tensor:
        return self.decode(data).dequantize()


class Q1_0(_UnknownToTheLibrary):
    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        return [blocks.scales, join_bits(blocks.codes > 0, 1, 1)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        return QuantizedWeight(2 * split_bits(data[:, 2:], 1, 1) - 1, read_half(data[:, :2]))


class TQ1_0(GgufFormat):
    """The library packs the digits. Given codes for weights, it has nothing to round."""

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        data = quants.quantize(blocks.codes.float().numpy(), GGMLQuantizationType.TQ1_0)
        return [torch.from_numpy(data[:, :-2].copy()), blocks.scales]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        ones = torch.ones(len(data), 1, dtype=torch.float16).view(torch.uint8)
        codes = self.dequantize(torch.cat([data[:, :-2], ones], 1))
        return QuantizedWeight(codes.to(torch.int8), read_half(data[:, -2:]))


class Q2_0(_UnknownToTheLibrary):
    """The codes -1 to 2, which are the 2-bit grid mirrored."""

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        return [-blocks.scales, join_bits(1 - blocks.codes, 2, 1)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        return QuantizedWeight(1 - split_bits(data[:, 2:], 2, 1), -read_half(data[:, :2]))


class Q4_0(GgufFormat):
    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        return [blocks.scales, join_bits(blocks.codes + 8, 4, 16)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        return QuantizedWeight(split_bits(data[:, 2:], 4, 16) - 8, read_half(data[:, :2]))


class Q5_0(GgufFormat):
    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        unsigned = blocks.codes + 16
        return [blocks.scales, join_bits(unsigned >> 4, 1, 1), join_bits(unsigned & 15, 4, 16)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, high, low = data.split([2, 4, 16], 1)
        codes = 16 * split_bits(high, 1, 1) + split_bits(low, 4, 16) - 16
        return QuantizedWeight(codes, read_half(d))


class Q8_0(GgufFormat):
    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        return [blocks.scales, blocks.codes]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        return QuantizedWeight(data[:, 2:].view(torch.int8), read_half(data[:, :2]))


class _WithMinimum(GgufFormat):
    """Another type's block, with what its lowest code stands for put in behind `d`."""

    SCALING = Scaling(minimums=True)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        assert blocks.min_scales is not None
        d, *codes = super().encode_blocks(blocks)  # type: ignore[safe-super]
        return [d, -blocks.min_scales, *codes]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        without = torch.cat([data[:, :2], data[:, 4:]], 1)
        plain = super().decode_blocks(without)  # type: ignore[safe-super]
        offset = torch.tensor(-self.grid.low)
        return replace(plain, min_scales=-read_half(data[:, 2:4]), lift=offset)


class Q4_1(_WithMinimum, Q4_0):
    pass


class Q5_1(_WithMinimum, Q5_0):
    pass
