"""K-quants: a float16 scale for each block, times an integer multiplier for each sub-block."""

from typing import ClassVar

import torch
from torch import Tensor

from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.scale_search import ScaleSearch, group_scales
from gsqflow.formats.weight import QuantizedWeight, storable_scales


class KQuant(GgufFormat):
    SUB_BLOCK: ClassVar[int] = 16
    MULTIPLIERS: ClassVar[range]
    has_plain_scales = False

    def search_scales(
        self, weight: Tensor, importance: Tensor, search: ScaleSearch
    ) -> QuantizedWeight:
        grid, size, multipliers = self.grid, self.SUB_BLOCK, self.MULTIPLIERS
        free = group_scales(weight, importance, grid, size, torch.float32, True, search)
        free = free.view(len(weight), -1, self.group_size // size)
        # The largest of a block's free scales takes the largest multiplier.
        largest = free.gather(-1, free.abs().argmax(-1, keepdim=True)) / max(multipliers, key=abs)
        trials = [largest, -largest] if multipliers.start == 0 else [largest]
        scales = storable_scales(torch.stack(trials), self.dtype)

        groups = weight.reshape(*free.shape, size)
        importance = importance if search.weighted else torch.ones_like(importance)
        importance, chosen, best = importance.view(groups.shape[1:]), [], []
        for rows in cache_sized(len(weight), weight.device, weight.shape[1]):
            steps = scales[:, rows].float().unsqueeze(-1)
            errors = [self._errors(groups[rows], importance, m * steps) for m in multipliers]
            least, places = torch.stack(errors).min(0)
            trial = least.sum(-1, keepdim=True).argmin(0, keepdim=True)
            best.append(scales[:, rows].gather(0, trial)[0, ..., 0])
            chosen.append(places.take_along_dim(trial, 0)[0].flatten(1) + multipliers.start)
        codes = torch.zeros_like(weight, dtype=torch.int8)
        return QuantizedWeight(codes, torch.cat(best), torch.cat(chosen).to(torch.int8))

    def multipliers_of(self, codes: Tensor, weight: QuantizedWeight) -> Tensor:
        """Return them by block. A weight with plain scales has multipliers of one."""
        ones = torch.ones_like(codes[:, :: self.SUB_BLOCK])
        return ones if weight.multipliers is None else weight.multipliers.reshape(ones.shape)

    def _errors(self, groups: Tensor, importance: Tensor, scales: Tensor) -> Tensor:
        rounded = self.grid.nearest((groups / scales).nan_to_num_()).mul_(scales)
        return rounded.sub_(groups).square_().mul_(importance).sum(-1)


class Q2_K(KQuant):
    """Ours tie each minimum to its multiplier. Another tool's file has free minimums."""

    MULTIPLIERS = range(16)  # which have no sign, so a whole block's codes lean to one side

    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        mins = multipliers = self.multipliers_of(codes, weight)
        min_scales = -self.grid.low * scales
        if weight.mins is not None and weight.min_scales is not None:
            mins, min_scales = weight.mins.reshape(mins.shape), weight.min_scales.reshape(-1, 1)
        both = join_bits(torch.cat([multipliers, mins], 1), 4, 16)
        return [both, join_bits(codes - self.grid.low, 2, 32), scales, min_scales]

    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        both, lifted, scales, min_scales = blocks.split([16, 64, 2, 2], 1)
        multipliers, mins = split_bits(both, 4, 16).chunk(2, 1)
        codes = split_bits(lifted, 2, 32) + self.grid.low
        return QuantizedWeight(codes, read_half(scales), multipliers, mins, read_half(min_scales))


class Q3_K(KQuant):
    MULTIPLIERS = range(-32, 32)

    def encode_blocks(self, codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
        codes, multipliers = codes + 4, self.multipliers_of(codes, weight) + 32
        return [
            *(join_bits(codes >> 2, 1, 32), join_bits(codes & 3, 2, 32)),
            *(join_bits(multipliers & 15, 4, 8), join_bits(multipliers >> 4, 2, 4), scales),
        ]

    def decode_blocks(self, blocks: Tensor) -> QuantizedWeight:
        high, low, low_multipliers, high_multipliers, scales = blocks.split([32, 64, 8, 4, 2], 1)
        codes = 4 * split_bits(high, 1, 32) + split_bits(low, 2, 32) - 4
        multipliers = 16 * split_bits(high_multipliers, 2, 4) + split_bits(low_multipliers, 4, 8)
        return QuantizedWeight(codes, read_half(scales), multipliers - 32)
