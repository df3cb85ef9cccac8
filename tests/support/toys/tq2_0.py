"""TQ2_0: ternary codes in two bits each, under a float16 scale for each 256 weights."""

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.weight import QuantizedWeight


class TQ2_0(GgufFormat):
    def encode_blocks(self, blocks):
        return [join_bits(blocks.codes + 1, 2, 32), blocks.scales]

    def decode_blocks(self, data):
        return QuantizedWeight(split_bits(data[:, :64], 2, 32) - 1, read_half(data[:, 64:]))
