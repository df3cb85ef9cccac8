"""llama.cpp's IQ types: a lookup table at 4 bits, and codebooks below, all from its library."""

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch
from gguf import quants
from torch import Tensor

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, join_words, read_half, split_bits, split_words
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.grid import LookupGrid
from gsqflow.formats.scaling import Multipliers, Scaling
from gsqflow.formats.weight import QuantizedWeight

LEVELS = LookupGrid(quants.IQ4_NL.kvalues)


class IQ4_NL(GgufFormat):
    @classmethod
    def own_grid(cls) -> LookupGrid:
        return LEVELS

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        return [blocks.scales, join_bits(LEVELS.places(blocks.codes), 4, 16)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        return QuantizedWeight(LEVELS.at(split_bits(data[:, 2:], 4, 16)), read_half(data[:, :2]))


class IQ4_XS(IQ4_NL):
    SCALING = Scaling(32, Multipliers(64, -32))

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        (scales, places), stored = super().encode_blocks(blocks), self.stored_multipliers(blocks)
        return [scales, join_bits(stored >> 4, 2, 1), join_bits(stored & 15, 4, 1), places]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, high, low, places = data.split([2, 2, 4, 128], 1)
        stored = 16 * split_bits(high, 2, 1) + split_bits(low, 4, 1)
        return self.with_multipliers(LEVELS.at(split_bits(places, 4, 16)), scales, stored)


class CodebookFormat(GgufFormat):
    SIGNS: ClassVar[Any]
    PARTS: ClassVar[int] = 1
    grid: Codebook

    @classmethod
    @cache
    def own_grid(cls) -> Codebook:
        return Codebook(_entries(cls.__name__), cls.SIGNS, cls.PARTS)

    def with_signs(self, places: Tensor, minuses: Tensor) -> Tensor:
        return self.grid.at(places) * (1 - 2 * minuses.to(torch.int8))


def _entries(name: str) -> Tensor:
    table = getattr(quants, name)
    table.init_grid()
    return torch.tensor(table.grid).view(table.grid_shape)


def _seven_signs(codes: Tensor) -> Tensor:
    """The eighth of a vector isn't stored, since it makes the number of minuses even."""
    return (codes < 0).view(len(codes), -1, 8)[..., :7]


def _eight_signs(stored: Tensor) -> Tensor:
    seven = stored.view(len(stored), -1, 7)
    return torch.cat([seven, seven.sum(-1, keepdim=True) % 2], -1).flatten(1)


class IQ2_XXS(CodebookFormat):
    SCALING, SIGNS = Scaling(32, Multipliers(16, 1 / 8, 1 / 4)), "even"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        places = self.grid.places(blocks.codes).view(-1, 8, 4)
        signs = _seven_signs(blocks.codes).reshape(-1, 8, 28)
        words = join_words([(places, 8), (signs, 1), (self.stored_multipliers(blocks), 4)])
        return [blocks.scales, words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        places, signs, stored = split_words(data[:, 2:], [(4, 8), (28, 1), (1, 4)])
        return self.with_multipliers(
            self.with_signs(places, _eight_signs(signs)), data[:, :2], stored
        )


class IQ2_XS(CodebookFormat):
    SCALING, SIGNS = Scaling(16, Multipliers(16, 1 / 8, 1 / 4)), "even"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        words = join_words([(self.grid.places(blocks.codes), 9), (_seven_signs(blocks.codes), 1)])
        return [blocks.scales, words, join_bits(self.stored_multipliers(blocks), 4, 1)]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, words, stored = data.split([2, 64, 8], 1)
        places, signs = split_words(words, [(1, 9), (7, 1)])
        codes = self.with_signs(places, _eight_signs(signs))
        return self.with_multipliers(codes, scales, split_bits(stored, 4, 1))


class IQ2_S(CodebookFormat):
    SCALING, SIGNS = Scaling(16, Multipliers(16, 1 / 8, 1 / 4)), "free"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        places = self.grid.places(blocks.codes)
        return [
            *(blocks.scales, join_bits(places & 255, 8, 1), join_bits(blocks.codes < 0, 1, 1)),
            *(join_bits(places >> 8, 2, 1), join_bits(self.stored_multipliers(blocks), 4, 1)),
        ]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, low, signs, high, stored = data.split([2, 32, 32, 8, 8], 1)
        codes = self.with_signs(256 * split_bits(high, 2, 1).long() + low, split_bits(signs, 1, 1))
        return self.with_multipliers(codes, scales, split_bits(stored, 4, 1))


class IQ3_XXS(CodebookFormat):
    """Its entries are of four weights, and its signs of eight."""

    SCALING, SIGNS, PARTS = Scaling(32, Multipliers(16, 1 / 4, 1 / 2)), "even", 2

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        signs = _seven_signs(blocks.codes).reshape(-1, 8, 28)
        words = join_words([(signs, 1), (self.stored_multipliers(blocks), 4)])
        return [blocks.scales, join_bits(self.grid.places(blocks.codes), 8, 1), words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, places, words = data.split([2, 64, 32], 1)
        signs, stored = split_words(words, [(28, 1), (1, 4)])
        return self.with_multipliers(self.with_signs(places, _eight_signs(signs)), scales, stored)


class IQ3_S(CodebookFormat):
    SCALING, SIGNS = Scaling(32, Multipliers(16, 1, 2)), "free"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        places = self.grid.places(blocks.codes)
        return [
            *(blocks.scales, join_bits(places & 255, 8, 1), join_bits(places >> 8, 1, 1)),
            *(join_bits(blocks.codes < 0, 1, 1), join_bits(self.stored_multipliers(blocks), 4, 1)),
        ]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, low, high, signs, stored = data.split([2, 64, 8, 32, 4], 1)
        codes = self.with_signs(256 * split_bits(high, 1, 1).long() + low, split_bits(signs, 1, 1))
        return self.with_multipliers(codes, scales, split_bits(stored, 4, 1))


class IQ1_S(CodebookFormat):
    """Ternary entries, which each sub-block lifts or lowers by an eighth."""

    SCALING, SIGNS = Scaling(32, Multipliers(8, 1, 2), lifts=(1 / 8, -1 / 8)), "fixed"

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        assert blocks.lift is not None
        places, stored = self.grid.places(blocks.codes), self.stored_multipliers(blocks)
        words = join_words([(places.view(-1, 8, 4) >> 8, 3), (stored, 3), (blocks.lift < 0, 1)])
        return [blocks.scales, join_bits(places & 255, 8, 1), words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        scales, low, words = data.split([2, 32, 16], 1)
        high, stored, lowered = split_words(words, [(4, 3), (1, 3), (1, 1)])
        weight = self.with_multipliers(self.grid.at(256 * high + low), scales, stored)
        return replace(weight, lift=torch.tensor(self.SCALING.lifts).half()[lowered])


class IQ1_M(CodebookFormat):
    """Each vector is lifted or lowered. So codes count in eighths, and each entry comes twice."""

    SCALING = Scaling(16, Multipliers(8, 1 / 8, 1 / 4))

    @classmethod
    @cache
    def own_grid(cls) -> Codebook:
        eighths = 8 * _entries("IQ1_M")
        return Codebook(torch.cat([eighths + 1, eighths - 1]), "fixed", spacing=8)

    def encode_blocks(self, blocks: QuantizedWeight) -> list[Tensor]:
        places, stored = self.grid.places(blocks.codes), self.stored_multipliers(blocks)
        # The scale is spread over the four words of multipliers, a quarter in each.
        quarters = split_bits(blocks.scales.view(torch.uint8), 4, 1)
        words = join_words([(stored.view(-1, 4, 4), 3), (quarters, 4)])
        return [join_bits(places & 255, 8, 1), join_bits(places >> 8, 4, 1), words]

    def decode_blocks(self, data: Tensor) -> QuantizedWeight:
        low, high, words = data.split([32, 16, 8], 1)
        stored, quarters = split_words(words, [(4, 3), (1, 4)])
        codes = self.grid.at(256 * split_bits(high, 4, 1).long() + low)
        return self.with_multipliers(codes, join_bits(quarters, 4, 1), stored)
