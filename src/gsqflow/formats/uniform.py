"""Evenly spaced codes with one scale for each group: in compressed-tensors, and in GGUF."""

import math

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from gsqflow.formats.base import CodeFormat, GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.weight import QuantizedWeight


class Uniform(CodeFormat):
    """Any width and group size."""

    def size(self, weight: QuantizedWeight) -> int:
        return _bytes(weight, self.grid.stored_bits)

    def least_size(self, weight: QuantizedWeight) -> int:
        return _bytes(weight, math.log2(len(self.grid.codes)))


def _bytes(weight: QuantizedWeight, bits: float) -> int:
    return math.ceil(weight.codes.numel() * bits / 8) + weight.scales.nbytes


class _UnknownToTheLibrary(GgufFormat):
    def dequantize(self, data: Tensor) -> Tensor:
        return self.decode(data).dequantize()


class Q1_0(_UnknownToTheLibrary):
    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        return [scales, join_bits(codes > 0, 1, 1)]

    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        return QuantizedWeight(2 * split_bits(blocks[:, 2:], 1, 1) - 1, read_half(blocks[:, :2]))


class TQ1_0(GgufFormat):
    """The library packs the digits. Given codes for weights, it has nothing to round."""

    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        blocks = quants.quantize(codes.float().numpy(), GGMLQuantizationType.TQ1_0)
        return [torch.from_numpy(blocks[:, :-2].copy()), scales]

    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        ones = torch.ones(len(blocks), 1, dtype=torch.float16).view(torch.uint8)
        codes = self.dequantize(torch.cat([blocks[:, :-2], ones], 1))
        return QuantizedWeight(codes.to(torch.int8), read_half(blocks[:, -2:]))


class Q2_0(_UnknownToTheLibrary):
    """Its grid is -1 to 2, which is ours mirrored."""

    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        return [-scales, join_bits(1 - codes, 2, 1)]

    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        return QuantizedWeight(1 - split_bits(blocks[:, 2:], 2, 1), -read_half(blocks[:, :2]))


class Q4_0(GgufFormat):
    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        return [scales, join_bits(codes + 8, 4, 16)]

    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        return QuantizedWeight(split_bits(blocks[:, 2:], 4, 16) - 8, read_half(blocks[:, :2]))
