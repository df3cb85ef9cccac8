"""K-quants: a float16 `d` for each block, times a small integer scale for each sub-block.

The fields of a block have their names from llama.cpp's structs.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.scaling import Scaling, SubScales
from gsqflow.formats.weight import QuantizedWeight


class Q2_K(GgufFormat):
    SCALING = Scaling(16, SubScales(16), minimums=True)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        d, scales = blocks.scales, self.stored_sub_scales(blocks)
        dmin, mins = blocks.min_scales, blocks.mins
        if dmin is None or mins is None:  # these only undo the offset of the stored codes
            dmin, mins = -self.grid.low * d, scales
        scales_and_mins = join_bits(torch.cat([scales, mins], 1), 4, 16)
        return [scales_and_mins, join_bits(blocks.codes - self.grid.low, 2, 32), d, dmin]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales_and_mins, qs, d, dmin = data.split([16, 64, 2, 2], 1)
        scales, mins = split_bits(scales_and_mins, 4, 16).chunk(2, 1)
        codes = split_bits(qs, 2, 32) + self.grid.low
        return QuantizedWeight(codes, read_half(d), scales, mins, read_half(dmin))


class Q3_K(GgufFormat):
    SCALING = Scaling(16, SubScales(64, -32))

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        unsigned, scales = blocks.codes + 4, self.stored_sub_scales(blocks)
        return [
            *(join_bits(unsigned >> 2, 1, 32), join_bits(unsigned & 3, 2, 32)),
            *(join_bits(scales & 15, 4, 8), join_bits(scales >> 4, 2, 4), blocks.scales),
        ]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        hmask, qs, low_scales, high_scales, d = data.split([32, 64, 8, 4, 2], 1)
        codes = 4 * split_bits(hmask, 1, 32) + split_bits(qs, 2, 32) - 4
        scales = 16 * split_bits(high_scales, 2, 4) + split_bits(low_scales, 4, 8)
        return self.with_sub_scales(codes, d, scales)


class Q4_K(GgufFormat):
    SCALING = Scaling(32, SubScales(64), minimums=True)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        assert blocks.mins is not None and blocks.min_scales is not None
        # The first four scales and mins have a byte each, whose top two bits are those of the last
        # four. The rest of these follows.
        both = torch.stack([self.stored_sub_scales(blocks), blocks.mins], 1)
        first, last = both[..., :4].flatten(1), both[..., 4:].flatten(1)
        scales = join_bits(first | last >> 4 << 6, 8, 1), join_bits(last & 15, 4, 4)
        codes = self._encode_codes(blocks.codes - self.grid.low)
        return [blocks.scales, blocks.min_scales, *scales, *codes]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, dmin, first, rest = data[:, :16].split([2, 2, 8, 4], 1)
        last = (first >> 6 << 4) + split_bits(rest, 4, 4)
        both = torch.cat([half.view(-1, 2, 4) for half in (first & 63, last)], 2).to(torch.int8)
        codes = self._decode_codes(data[:, 16:]) + self.grid.low
        return replace(
            self.with_sub_scales(codes, d, both[:, 0]),
            mins=both[:, 1],
            min_scales=read_half(dmin),
            lift=torch.tensor(-self.grid.low),
        )

    def _encode_codes(self, unsigned: Tensor) -> list[Tensor]:
        return [join_bits(unsigned, 4, 32)]

    def _decode_codes(self, data: Tensor) -> Tensor:
        return split_bits(data, 4, 32)


class Q5_K(Q4_K):
    def _encode_codes(self, unsigned: Tensor) -> list[Tensor]:
        return [join_bits(unsigned >> 4, 1, 32), join_bits(unsigned & 15, 4, 32)]

    def _decode_codes(self, data: Tensor) -> Tensor:
        return 16 * split_bits(data[:, :32], 1, 32) + split_bits(data[:, 32:], 4, 32)


class Q6_K(GgufFormat):
    SCALING = Scaling(16, SubScales(256, -128))

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        unsigned, scales = blocks.codes + 32, (self.stored_sub_scales(blocks) - 128).to(torch.int8)
        ql, qh = join_bits(unsigned & 15, 4, 64), join_bits(unsigned >> 4, 2, 32)
        return [ql, qh, scales, blocks.scales]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        ql, qh, scales, d = data.split([128, 64, 16, 2], 1)
        codes = 16 * split_bits(qh, 2, 32) + split_bits(ql, 4, 64) - 32
        return QuantizedWeight(codes, read_half(d), scales.view(torch.int8))
