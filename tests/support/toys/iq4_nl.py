"""IQ4_NL: a lookup table of 16 levels, under a float16 scale for each 32 weights."""

import torch

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.weight import QuantizedWeight

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class IQ4_NL(GgufFormat):
    GRID = Codebook([[level] for level in LEVELS])

    def encode_blocks(self, codes, scales, weight):
        return [scales, join_bits(self.grid.indices(codes), 4, 16)]

    def decode_blocks(self, blocks):
        codes = torch.tensor(LEVELS, dtype=torch.int8)[split_bits(blocks[:, 2:], 4, 16).long()]
        return QuantizedWeight(codes, read_half(blocks[:, :2]))
