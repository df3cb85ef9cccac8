"""llama.cpp's IQ types: a lookup table at 4 bits, and codebooks below, all from its library."""

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, join_words, read_half, split_bits, split_words
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.grid import LookupGrid
from gsqflow.formats.scaling import Scaling, SubScales
from gsqflow.formats.weight import QuantizedWeight

LEVELS = LookupGrid(quants.IQ4_NL.kvalues)
# A byte holds the signs of eight weights, with a bit for each minus. Where a file stores only
# seven, the eighth makes the number of minuses even.
_MINUSES = torch.arange(256).unsqueeze(1) >> torch.arange(8) & 1
_EVEN_MINUSES = _MINUSES[torch.arange(128) + 128 * (_MINUSES[:128].sum(1) % 2)]
# For each such number, its eight factors as the bytes of one word, which is quick to look up.
_FACTORS = {
    signs: (1 - 2 * minuses).to(torch.int8).view(torch.int64).flatten()
    for signs, minuses in (("free", _MINUSES), ("even", _EVEN_MINUSES))
}


class IQ4_NL(GgufFormat):
    @classmethod
    def own_grid(cls) -> LookupGrid:
        return LEVELS

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        return [blocks.scales, join_bits(LEVELS.indices(blocks.codes), 4, 16)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        return QuantizedWeight(LEVELS.at(split_bits(data[:, 2:], 4, 16)), read_half(data[:, :2]))


class IQ4_XS(IQ4_NL):
    SCALING = Scaling(32, SubScales(64, -32))

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        (d, indices), scales = super().encode_blocks(blocks), self.stored_sub_scales(blocks)
        return [d, join_bits(scales >> 4, 2, 1), join_bits(scales & 15, 4, 1), indices]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, high, low, indices = data.split([2, 2, 4, 128], 1)
        scales = 16 * split_bits(high, 2, 1) + split_bits(low, 4, 1)
        return self.with_sub_scales(LEVELS.at(split_bits(indices, 4, 16)), d, scales)


class CodebookFormat(GgufFormat):
    SIGNS: ClassVar[Any]
    PARTS: ClassVar[int] = 1
    grid: Codebook

    @classmethod
    @cache
    def own_grid(cls) -> Codebook:
        return Codebook(_entries(cls.__name__), cls.SIGNS, cls.PARTS)

    def with_signs(self, indices: Tensor, signs: Tensor) -> Tensor:
        """Return the codes, given one number for the stored signs of each eight."""
        factors = _FACTORS[self.SIGNS].index_select(0, signs.int().flatten())
        return self.grid.at(indices) * factors.view(torch.int8).view(len(signs), -1)


def _entries(name: str) -> Tensor:
    table = getattr(quants, name)
    table.init_grid()
    return torch.tensor(table.grid).view(table.grid_shape)


def _eight_signs(codes: Tensor) -> Tensor:
    minuses = np.packbits(codes.numpy() < 0, bitorder="little")
    return torch.from_numpy(minuses).view(len(codes), -1)


def _seven_signs(codes: Tensor) -> Tensor:
    return _eight_signs(codes) & 127


class IQ2_XXS(CodebookFormat):
    SCALING, SIGNS = Scaling(32, SubScales(16, 1 / 8, 1 / 4)), "even"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        indices = self.grid.indices(blocks.codes).view(-1, 8, 4)
        signs = _seven_signs(blocks.codes).view(-1, 8, 4)
        words = join_words([(indices, 8), (signs, 7), (self.stored_sub_scales(blocks), 4)])
        return [blocks.scales, words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        indices, signs, scales = split_words(data[:, 2:], [(4, 8), (4, 7), (1, 4)])
        return self.with_sub_scales(self.with_signs(indices, signs), data[:, :2], scales)


class IQ2_XS(CodebookFormat):
    SCALING, SIGNS = Scaling(16, SubScales(16, 1 / 8, 1 / 4)), "even"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        words = join_words([(self.grid.indices(blocks.codes), 9), (_seven_signs(blocks.codes), 7)])
        return [blocks.scales, words, join_bits(self.stored_sub_scales(blocks), 4, 1)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, words, scales = data.split([2, 64, 8], 1)
        indices, signs = split_words(words, [(1, 9), (1, 7)])
        return self.with_sub_scales(self.with_signs(indices, signs), d, split_bits(scales, 4, 1))


class IQ2_S(CodebookFormat):
    SCALING, SIGNS = Scaling(16, SubScales(16, 1 / 8, 1 / 4)), "free"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        indices = self.grid.indices(blocks.codes)
        return [
            *(blocks.scales, join_bits(indices & 255, 8, 1), _eight_signs(blocks.codes)),
            *(join_bits(indices >> 8, 2, 1), join_bits(self.stored_sub_scales(blocks), 4, 1)),
        ]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, low, signs, high, scales = data.split([2, 32, 32, 8, 8], 1)
        codes = self.with_signs(256 * split_bits(high, 2, 1).long() + low, signs)
        return self.with_sub_scales(codes, d, split_bits(scales, 4, 1))


class IQ3_XXS(CodebookFormat):
    """Entries of four weights, with signs that are stored for eight at a time."""

    SCALING, SIGNS, PARTS = Scaling(32, SubScales(16, 1 / 4, 1 / 2), stretch=1.12), "even", 2

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        signs = _seven_signs(blocks.codes).view(-1, 8, 4)
        words = join_words([(signs, 7), (self.stored_sub_scales(blocks), 4)])
        return [blocks.scales, join_bits(self.grid.indices(blocks.codes), 8, 1), words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, indices, words = data.split([2, 64, 32], 1)
        signs, scales = split_words(words, [(4, 7), (1, 4)])
        return self.with_sub_scales(self.with_signs(indices, signs), d, scales)


class IQ3_S(CodebookFormat):
    SCALING, SIGNS = Scaling(32, SubScales(16, 1, 2), stretch=1.12), "free"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        indices = self.grid.indices(blocks.codes)
        return [
            *(blocks.scales, join_bits(indices & 255, 8, 1), join_bits(indices >> 8, 1, 1)),
            *(_eight_signs(blocks.codes), join_bits(self.stored_sub_scales(blocks), 4, 1)),
        ]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, low, high, signs, scales = data.split([2, 64, 8, 32, 4], 1)
        codes = self.with_signs(256 * split_bits(high, 1, 1).long() + low, signs)
        return self.with_sub_scales(codes, d, split_bits(scales, 4, 1))


class IQ1_S(CodebookFormat):
    """Ternary entries, which each sub-block offsets by plus or minus an eighth."""

    SCALING = Scaling(32, SubScales(8, 1, 2), code_offsets=(1 / 8, -1 / 8), stretch=0.85)
    SIGNS = "fixed"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        assert blocks.lift is not None
        indices, scales = self.grid.indices(blocks.codes), self.stored_sub_scales(blocks)
        words = join_words([(indices.view(-1, 8, 4) >> 8, 3), (scales, 3), (blocks.lift < 0, 1)])
        return [blocks.scales, join_bits(indices & 255, 8, 1), words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        d, low, words = data.split([2, 32, 16], 1)
        high, scales, negative = split_words(words, [(4, 3), (1, 3), (1, 1)])
        weight = self.with_sub_scales(self.grid.at(256 * high + low), d, scales)
        return replace(weight, lift=torch.tensor(self.SCALING.code_offsets).half()[negative])


class IQ1_M(CodebookFormat):
    """Each vector has its own offset. So codes count in eighths, and each entry comes twice."""

    SCALING = Scaling(16, SubScales(8, 1 / 8, 1 / 4), stretch=0.85)

    @classmethod
    @cache
    def own_grid(cls) -> Codebook:
        eighths = 8 * _entries("IQ1_M")
        return Codebook(torch.cat([eighths + 1, eighths - 1]), "fixed", spacing=8)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        indices, scales = self.grid.indices(blocks.codes), self.stored_sub_scales(blocks)
        # `d` is spread over the four words of scales, a quarter in each.
        quarters = split_bits(blocks.scales.view(torch.uint8), 4, 1)
        words = join_words([(scales.view(-1, 4, 4), 3), (quarters, 4)])
        return [join_bits(indices & 255, 8, 1), join_bits(indices >> 8, 4, 1), words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        low, high, words = data.split([32, 16, 8], 1)
        scales, quarters = split_words(words, [(4, 3), (1, 4)])
        codes = self.grid.at(256 * split_bits(high, 4, 1).long() + low)
        return self.with_sub_scales(codes, join_bits(quarters, 4, 1), scales)
