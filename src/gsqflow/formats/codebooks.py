"""Grids whose codes are chosen a vector at a time, from a table of entries.

The search keeps vectors along the last dimension, so that each step is one long, simple loop.
"""

import itertools
from functools import cache, cached_property
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from gsqflow.formats.chunks import tiles
from gsqflow.formats.compiled import as_array, cpu_kernels
from gsqflow.formats.entry_search import CLASSES, class_minima, least
from gsqflow.formats.grid import Grid, Listed, Unrounded
from gsqflow.formats.near_entries import NearEntries
from gsqflow.formats.widths import Shifts

CANDIDATES = 4  # for each vector in training
# The entries that go on to be ranked by the whole metric, by the number of entries in a vector.
SHORTLISTED = {1: 6, 2: 3}
WORK_PER_VECTOR = 64  # makes tiles whose temporaries stay in a CPU's cache
FARTHEST = 1e6  # keeps squared distances finite
# How many of a cell's near entries a CPU tries, by the weights in an entry.
TRIED_FOR_SCALES, TRIED_FOR_CODES = {4: 8, 8: 16}, {4: 16, 8: 32}


class Codebook(Grid):
    def __init__(
        self,
        entries: Tensor,
        signs: Literal["fixed", "free", "even"],
        parts: int = 1,
        spacing: float | None = None,
    ) -> None:
        """A vector is `parts` entries side by side, and an entry is a row of small integers.

        Unless signs are fixed, entries are magnitudes. A vector then takes any signs, or any with
        an even number of minuses.
        """
        self.entries, self._signs, self._parts = entries.float(), signs, parts
        levels = entries.flatten() if signs == "fixed" else torch.cat([entries, -entries])
        super().__init__(levels.int().unique().tolist())
        self.vector, self.spacing = parts * entries.shape[1], spacing or self.spacing
        self._sign_rules = signs != "fixed", signs == "even"  # as the kernels take them
        # Kept on a GPU, since each upload makes the host wait.
        self._entries_on = cache(lambda device: self.entries.contiguous().to(device))
        self.typical_code = float(self.entries.pow(4).mean()) ** 0.25

    def nearest(self, values: Tensor) -> Tensor:
        best = self._listed(Unrounded(values), 1, fused=False).choices[0]
        return best.T.reshape(values.shape).to(values.dtype)

    def candidates(
        self, codes: Tensor, unrounded: Unrounded, shifts: Shifts, fused: bool = False
    ) -> Listed:
        listed = self._listed(unrounded, CANDIDATES, fused)
        # Training starts at `codes`, for whose errors GPTQ has made up. So they take first place
        # even where this search ranks a near tie otherwise.
        first, found = codes.reshape(-1, self.vector).T.to(torch.int8)[None], listed.choices
        is_past = (found[:-1] == first).all(1, keepdim=True).cumsum(0) > 0
        others = torch.where(is_past, found[1:], found[:-1])
        return Listed(torch.cat([first, others]).contiguous(), listed.costs)

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        count = shape.numel() // self.entries.shape[1]
        indices = torch.randint(len(self.entries), (count,), generator=generator)
        vectors = self.entries[indices].view(-1, self.vector)
        if self._signs != "fixed":
            signs = 2 * torch.randint(2, vectors.shape, generator=generator) - 1
            if self._signs == "even":
                signs[:, 0] *= signs.prod(1)
            vectors = vectors * signs
        return vectors.view(shape)

    def confine(self, values: Tensor) -> Tensor:
        """Clamp far out only, since clamping one weight can make another entry the nearest."""
        return values.clamp_(4 * self.low, 4 * self.high)

    def errors(self, values: Tensor, importance: Tensor, fused: bool = False) -> Tensor:
        size, columns = self.entries.shape[1], values.shape[-1]
        if kernels := cpu_kernels(values, fused):
            metric = importance.sqrt().expand(values.shape[:-1]).reshape(-1, self.vector)
            vectors, depth = values.reshape(-1, self.vector, columns), TRIED_FOR_SCALES[size]
            _, costs = self._search_cells(kernels, vectors, metric.diag_embed(), depth)
            return costs.view(*values.shape[:-2], -1, columns).sum(-2)
        # Signs count as free here. Few scales change what even signs would add.
        targets = values.clamp_(-FARTHEST, FARTHEST).reshape(-1, size, columns)
        targets = targets if self._signs == "fixed" else targets.abs()
        weights = importance.expand(values.shape[:-1]).reshape(-1, size)
        minima = class_minima(targets, weights, self._entries_on(values.device), False, fused)
        return minima.amin(1).view(*values.shape[:-2], -1, columns).sum(-2)

    def ranked(
        self, vectors: Tensor, metric: Tensor, count: int, fused: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the best `[sets, count, size, n]` codes for `[sets, size, n]`, and their costs.

        A miss `e` costs the squared length of `metric @ e`. Each set's is lower triangular.
        """
        if count == 1 and (kernels := cpu_kernels(vectors, fused)):
            depth = TRIED_FOR_CODES[self.entries.shape[1]]
            codes, costs = self._search_cells(kernels, vectors, metric, depth)
            return codes.unsqueeze(1), costs.unsqueeze(1)
        if count == 1 and fused:
            from gsqflow.formats.kernels import search_codebook  # late, since Triton may be absent

            entries, signs = self._entries_on(vectors.device), self._sign_rules
            codes, costs = search_codebook(vectors, metric, entries, *signs, CLASSES)
            return codes.unsqueeze(1), costs.unsqueeze(1)
        (sets, size, n), device = vectors.shape, vectors.device
        codes = torch.empty(sets, count, size, n, dtype=torch.int8, device=device)
        costs = vectors.new_empty(sets, count, n)
        for some, part in tiles(sets, n, device, WORK_PER_VECTOR):
            tile = vectors[some, :, part].clamp(-FARTHEST, FARTHEST).contiguous()
            trials = self._trials(tile, metric[some].square().sum(-2), fused)
            misses = metric[some] @ (trials - tile.unsqueeze(2)).flatten(2)
            all_costs = misses.square_().sum(1).view(len(tile), -1, tile.shape[-1])
            best = least(all_costs, count, 1)
            costs[some, :, part] = all_costs.gather(1, best)
            chosen = trials.gather(2, best.unsqueeze(1).expand(-1, size, -1, -1))
            codes[some, :, :, part] = chosen.transpose(1, 2)
        return codes, costs

    def indices(self, codes: Tensor) -> Tensor:
        """Return the index of each entry in `[rows, weights]` codes, as a file stores it."""
        entries = codes.reshape(len(codes), -1, self.entries.shape[1])
        wanted = self._numbers(entries if self._signs == "fixed" else entries.abs())
        table = self._indices_by_remainder
        return table.index_select(0, wanted.flatten() % len(table)).view(wanted.shape)

    def at(self, indices: Tensor) -> Tensor:
        """Return the entries at these indices, without any free signs."""
        found = self._numbers(self.entries).index_select(0, indices.int().flatten())
        return found.view(torch.int8).view(len(indices), -1)

    @cached_property
    def _indices_by_remainder(self) -> Tensor:
        """A hash table of the entries, of a size at which no two of them collide."""
        numbers, count = self._numbers(self.entries), len(self.entries)
        sizes = itertools.count(count**2 // 4 + 1, 2)
        size = next(size for size in sizes if len((numbers % size).unique()) == count)
        table = torch.zeros(size, dtype=torch.int16)
        table[numbers % size] = torch.arange(count, dtype=torch.int16)
        return table

    @staticmethod
    def _numbers(entries: Tensor) -> Tensor:
        """Read each entry's bytes as one integer."""
        integer = {4: torch.int32, 8: torch.int64}[entries.shape[-1]]
        return entries.to(torch.int8).contiguous().view(integer).squeeze(-1)

    @cached_property
    def _near(self) -> NearEntries:
        return NearEntries(self.entries.to(torch.int8).numpy())

    def _search_cells(
        self, kernels: ModuleType, vectors: Tensor, metric: Tensor, depth: int
    ) -> tuple[Tensor, Tensor]:
        codes = torch.empty(vectors.shape, dtype=torch.int8)
        costs = torch.empty(len(vectors), vectors.shape[2])
        arrays = codes.numpy(), costs.numpy(), as_array(vectors), as_array(metric)
        near = self._near.lists, self._near.centres
        kernels.search_codebook(*arrays, *near, depth, *self._sign_rules)
        return codes, costs

    def _listed(self, unrounded: Unrounded, count: int, fused: bool) -> Listed:
        values, metric, size = unrounded.values.float(), unrounded.metric, self.vector
        if metric is None:
            values, metric = values.reshape(-1, size), torch.eye(size, device=values.device)
        # The vectors of one column of a matrix share their metric.
        by_column = values.view(-1, values.shape[-2], values.shape[-1] // size, size)
        matrices, rows, columns, _ = by_column.shape
        vectors = by_column.permute(0, 2, 3, 1).reshape(-1, size, rows)
        codes, costs = self.ranked(vectors, metric.reshape(-1, size, size), count, fused)
        return Listed(
            codes.view(matrices, columns, count, size, rows).permute(2, 3, 0, 4, 1).flatten(2),
            costs.view(matrices, columns, count, rows).permute(2, 0, 3, 1).flatten(1),
        )

    def _trials(self, vectors: Tensor, weights: Tensor, fused: bool) -> Tensor:
        """Return `[sets, size, trials, n]` codes that are near under the metric's diagonal."""
        if self._signs == "fixed":
            return self._near_entries(vectors, weights, fused)
        magnitudes, signs = vectors.abs(), torch.ones_like(vectors).copysign_(vectors)
        near = self._near_entries(magnitudes, weights, fused)
        # What it costs to flip each sign, in proportion.
        cheapest = least(near * (magnitudes * weights.unsqueeze(-1)).unsqueeze(2), 3, 1)
        first, second, third = (
            torch.ones_like(near).scatter_(1, flip, -1.0) for flip in cheapest.split(1, 1)
        )
        near = near * signs.unsqueeze(2)
        if self._signs == "free":
            return torch.cat([near, near * first, near * second], 2)
        # With an odd number of minuses, one sign flips. With an even number, none or two do.
        is_even = (signs.prod(1) > 0).float()[:, None, None]
        near = near * torch.lerp(torch.ones_like(first), first, is_even)
        return torch.cat([near * first, near * second, near * third], 2)

    def _near_entries(self, targets: Tensor, weights: Tensor, fused: bool) -> Tensor:
        (sets, _, n), size = targets.shape, self.entries.shape[1]
        entries, count = self._entries_on(targets.device), SHORTLISTED[self._parts]
        minima = class_minima(
            targets.reshape(-1, size, n), weights.reshape(-1, size), entries, True, fused
        )
        indices = minima.gather(1, least(minima, count, 1)).view(torch.int32) & (len(entries) - 1)
        near = entries.T.contiguous().index_select(1, indices.flatten())
        near = near.view(size, sets, self._parts, count, n).permute(2, 1, 0, 3, 4)
        if self._parts == 1:
            return near[0].contiguous()
        left, right = torch.broadcast_tensors(near[0].unsqueeze(3), near[1].unsqueeze(2))
        return torch.cat([left, right], 1).flatten(2, 3)
