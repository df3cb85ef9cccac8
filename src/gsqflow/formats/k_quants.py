"""K-quants: a float16 scale for each block, times an integer multiplier for each sub-block."""

from dataclasses import replace

import torch
from torch import Tensor

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.scaling import Multipliers, Scaling
from gsqflow.formats.weight import QuantizedWeight


class Q2_K(GgufFormat):
    SCALING = Scaling(16, Multipliers(16), minimums=True)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        mins = multipliers = self.stored_multipliers(blocks)
        min_scales = -self.grid.low * blocks.scales
        if blocks.mins is not None and blocks.min_scales is not None:
            mins, min_scales = blocks.mins, blocks.min_scales
        both = join_bits(torch.cat([multipliers, mins], 1), 4, 16)
        return [both, join_bits(blocks.codes - self.grid.low, 2, 32), blocks.scales, min_scales]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        both, lifted, scales, min_scales = data.split([16, 64, 2, 2], 1)
        multipliers, mins = split_bits(both, 4, 16).chunk(2, 1)
        codes = split_bits(lifted, 2, 32) + self.grid.low
        return QuantizedWeight(codes, read_half(scales), multipliers, mins, read_half(min_scales))


class Q3_K(GgufFormat):
    SCALING = Scaling(16, Multipliers(64, -32))

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        lifted, stored = blocks.codes + 4, self.stored_multipliers(blocks)
        return [
            *(join_bits(lifted >> 2, 1, 32), join_bits(lifted & 3, 2, 32)),
            *(join_bits(stored & 15, 4, 8), join_bits(stored >> 4, 2, 4), blocks.scales),
        ]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        high, low, low_stored, high_stored, scales = data.split([32, 64, 8, 4, 2], 1)
        codes = 4 * split_bits(high, 1, 32) + split_bits(low, 2, 32) - 4
        stored = 16 * split_bits(high_stored, 2, 4) + split_bits(low_stored, 4, 8)
        return self.with_multipliers(codes, scales, stored)


class Q4_K(GgufFormat):
    SCALING = Scaling(32, Multipliers(64), minimums=True)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        assert blocks.mins is not None and blocks.min_scales is not None
        # The first four multipliers and minimums have a byte each, whose top two bits are those of
        # the last four. The rest of these follows.
        both = torch.stack([self.stored_multipliers(blocks), blocks.mins], 1)
        first, last = both[..., :4].flatten(1), both[..., 4:].flatten(1)
        stored = join_bits(first | last >> 4 << 6, 8, 1), join_bits(last & 15, 4, 4)
        codes = self._encode_codes(blocks.codes - self.grid.low)
        return [blocks.scales, blocks.min_scales, *stored, *codes]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, min_scales, first, rest = data[:, :16].split([2, 2, 8, 4], 1)
        last = (first >> 6 << 4) + split_bits(rest, 4, 4)
        both = torch.cat([each.view(-1, 2, 4) for each in (first & 63, last)], 2).to(torch.int8)
        codes = self._decode_codes(data[:, 16:]) + self.grid.low
        return replace(
            self.with_multipliers(codes, scales, both[:, 0]),
            mins=both[:, 1],
            min_scales=read_half(min_scales),
            lift=torch.tensor(-self.grid.low),
        )

    def _encode_codes(self, lifted: Tensor) -> list[Tensor]:
        return [join_bits(lifted, 4, 32)]

    def _decode_codes(self, data: Tensor) -> Tensor:
        return split_bits(data, 4, 32)


class Q5_K(Q4_K):
    def _encode_codes(self, lifted: Tensor) -> list[Tensor]:
        return [join_bits(lifted >> 4, 1, 32), join_bits(lifted & 15, 4, 32)]

    def _decode_codes(self, data: Tensor) -> Tensor:
        return 16 * split_bits(data[:, :32], 1, 32) + split_bits(data[:, 32:], 4, 32)


class Q6_K(GgufFormat):
    SCALING = Scaling(16, Multipliers(256, -128))

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        lifted, signed = blocks.codes + 32, (self.stored_multipliers(blocks) - 128).to(torch.int8)
        return [join_bits(lifted & 15, 4, 64), join_bits(lifted >> 4, 2, 32), signed, blocks.scales]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        low, high, signed, scales = data.split([128, 64, 16, 2], 1)
        codes = 16 * split_bits(high, 2, 32) + split_bits(low, 4, 64) - 32
        return QuantizedWeight(codes, read_half(scales), signed.view(torch.int8))
