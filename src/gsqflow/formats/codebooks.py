"""Grids that list their codes: lookup tables of levels, and codebooks of vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Candidates, Grid


class Codebook(Grid):
    def __init__(self, entries: Sequence[Sequence[int]]) -> None:
        """Each entry is a vector of integers that fit a byte. A lookup table's have one each."""
        self._entries = torch.tensor(entries, dtype=torch.float32)
        self._levels = sorted({level for entry in entries for level in entry})

    @property
    def codes(self) -> Sequence[int]:
        return self._levels

    @property
    def stored_bits(self) -> int:
        return 8

    @property
    def vector(self) -> int:
        return self._entries.shape[1]

    def nearest(self, values: Tensor) -> Tensor:
        return self._entries.to(values)[self.indices(values)].view(values.shape)

    def indices(self, values: Tensor) -> Tensor:
        """Return the number of each vector's nearest entry, which is what a file stores."""
        return self._ranked(values, 1).view(*values.shape[:-1], -1)

    def candidates(self, codes: Tensor, unrounded: Tensor, shifts: int) -> Candidates:
        ranked = self._ranked(unrounded, min(2 * shifts + 1, len(self._entries)))
        return Candidates(self._entries.to(codes.device, torch.int8)[ranked.T])

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        count = shape.numel() // self.vector
        places = torch.randint(len(self._entries), (count,), generator=generator)
        return self._entries[places].view(shape)

    def confine(self, values: Tensor) -> Tensor:
        """Clamping one weight of a vector could make another entry the nearest."""
        return super().confine(values) if self.vector == 1 else values

    def _ranked(self, values: Tensor, count: int) -> Tensor:
        """Return `[vectors, count]` numbers of entries, the nearest first."""
        vectors, entries = values.reshape(-1, self.vector).float(), self._entries.to(values.device)
        ranked = torch.empty(len(vectors), count, dtype=torch.long, device=values.device)
        for part in cache_sized(len(vectors), values.device, entries.numel()):
            distances = (vectors[part].unsqueeze(1) - entries).square_().sum(-1)
            ranked[part] = distances.topk(count, largest=False).indices
        return ranked
