"""The codes that a format allows: how to round to them, and which ones training chooses among."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gsqflow.formats.chunks import tiles
from gsqflow.formats.compiled import as_array, cpu_kernels
from gsqflow.formats.entry_search import least
from gsqflow.formats.widths import CODES, NEAREST, Shifts, Width, stored_bits

MOST_WHOLE_LEVELS = 4  # a larger grid is trained as shifts from the initial code
UNEVEN_LEVELS = 16  # the most that a grid with gaps may have, as in `cpu_kernels.LEVELS`


@dataclass(frozen=True)
class Unrounded:
    """A matrix as GPTQ saw it, from which training takes its candidates and first logits."""

    values: Tensor  # each weight over its scale, just before it was rounded
    # With vectors, a miss `e` costs the squared length of `metric @ e`. Their plain length counts
    # without it. It is `[..., vectors of a row, size, size]`.
    metric: Tensor | None = None

    def tensors(self, linear: str) -> dict[str, Tensor]:
        metric = {} if self.metric is None else {f"{linear}.metric": self.metric.clone()}
        # Over the tiny scale of a group of zeros, an error that is fed back would overflow.
        most = torch.finfo(torch.float16).max
        return {linear: self.values.half().clamp(-most, most).contiguous()} | metric

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], linear: str) -> "Unrounded":
        return cls(tensors[linear], tensors.get(f"{linear}.metric"))


@dataclass(frozen=True)
class Spaced:
    """Candidates that are the same evenly spaced values for every weight."""

    choices: range
    origins: Tensor | None = None  # the flat codes that they are added to

    vector = 1

    def __len__(self) -> int:
        return len(self.choices)

    def values(self, device: torch.device) -> Tensor:
        choices = self.choices
        return torch.arange(choices.start, choices.stop, choices.step, device=device).float()

    def pick(self, indices: Tensor) -> Tensor:
        """Return the flat float32 codes, given each weight's index among its candidates."""
        values = self.values(indices.device)[indices]
        return values if self.origins is None else values + self.origins

    def part(self, weights: slice) -> "Spaced":
        return self if self.origins is None else replace(self, origins=self.origins[weights])


class Pair(Spaced):
    """A code and the next one up."""


@dataclass(frozen=True)
class Listed:
    """Separate candidates for each vector. Vectors come last, so that loops run along them."""

    choices: Tensor  # int8, [candidates, vector size, vectors]
    costs: Tensor  # [candidates, vectors]: the squared distances from the unrounded values

    def __len__(self) -> int:
        return len(self.choices)

    @property
    def vector(self) -> int:
        return self.choices.shape[1]

    def pick(self, indices: Tensor) -> Tensor:
        """Return the flat float32 codes, given each vector's index among its candidates."""
        return self.choices.take_along_dim(indices.view(1, 1, -1), 0)[0].T.flatten().float()

    def part(self, weights: slice) -> "Listed":
        start, stop, _ = weights.indices(self.choices[0].numel())
        vectors = slice(start // self.vector, stop // self.vector)
        return Listed(self.choices[..., vectors].contiguous(), self.costs[:, vectors])


Candidates = Spaced | Listed  # what training may make of some flat weights' codes


class Grid(ABC):
    """The codes that a format allows.

    Methods take weights over their scales, with whole vectors along the last dimension. `fused`
    allows them to use Triton kernels.
    """

    vector = 1  # the weights that are rounded together

    def __init__(self, codes: Sequence[int]) -> None:
        """Take every value that one weight's code can have, ascending."""
        self.codes, self.low, self.high = codes, codes[0], codes[-1]
        self.spacing = (self.high - self.low) / (len(codes) - 1)  # the mean between neighbours
        self.is_symmetric = self.low == -self.high
        self.stored_bits = (len(codes) - 1).bit_length()  # of a code in a packed layer

    @abstractmethod
    def nearest(self, values: Tensor) -> Tensor:
        """Round to codes, in the type of `values`."""

    @abstractmethod
    def candidates(
        self, codes: Tensor, unrounded: Unrounded, shifts: Shifts, fused: bool = False
    ) -> Candidates:
        """Return a few candidates for each weight or vector. `shifts` is for even grids."""

    @abstractmethod
    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Return values on the host that round to each code with the same probability."""

    def best_trials(
        self,
        values: Tensor,
        importance: Tensor,
        steps: Tensor,
        offsets: Tensor | None,
        fused: bool = False,
    ) -> Tensor:
        """Return the `[sets, 1, rows]` numbers of the trials that round with the least error.

        `values` is `[sets, weights, rows]`, and `importance` is `[sets, weights]`. A trial rounds
        `(values - offset) / step`, and `steps` and `offsets` are `[sets, trials, rows]`.
        """
        if self.vector == 1 and (kernels := cpu_kernels(values, fused)):
            best = torch.empty(len(values), values.shape[2], dtype=torch.long)
            given = values, importance, steps, steps[:, :0] if offsets is None else offsets
            kernels.best_trials(best.numpy(), *map(as_array, given), *self.levels)
            return best.unsqueeze(1)
        if self.vector == 1 and fused:
            from gsqflow.formats.kernels import best_trials  # late, since Triton may be absent

            return best_trials(self.rounding_on(values.device), values, importance, steps, offsets)
        errors = torch.empty_like(steps)
        for some, rows in tiles(len(values), values.shape[2], values.device, steps.shape[1] * 4):
            tile = values[some, None, :, rows]
            tile = tile if offsets is None else tile - offsets[some, :, None, rows]
            tile = tile / steps[some, :, None, rows]
            errors[some, :, rows] = self.errors(tile, importance[some, None], fused)
        return least(errors.mul_(steps.square()), 1, 1)

    def levels_on(self, device: torch.device) -> Tensor:
        return _on_device(tuple(self.codes), device)

    def rounding_on(self, device: torch.device) -> tuple[Tensor, float, float, int]:
        """For Triton's kernels: the arguments of `kernels.nearest`."""
        count = 0 if self.spacing == 1 else len(self.codes)
        return self.levels_on(device), float(self.low), float(self.high), count

    @cached_property
    def levels(self) -> tuple[NDArray[np.float32], bool]:
        """For the CPU's kernels: the codes, and whether they are all integers between the ends."""
        if self.spacing == 1:
            return np.array(self.codes, np.float32), True
        missing = UNEVEN_LEVELS - len(self.codes)
        return np.pad(np.array(self.codes, np.float32), (0, missing), "edge"), False

    def errors(self, values: Tensor, importance: Tensor, fused: bool = False) -> Tensor:
        """Return the weighted squared error of rounding each column of `[..., weights, columns]`.

        `importance` is `[..., weights]`, and `values` may be overwritten.
        """
        squares = values.sub_(self.nearest(values)).square_()
        return squares.mul_(importance.unsqueeze(-1)).sum(-2)

    def confine(self, values: Tensor) -> Tensor:
        """Clamp in place to half a step beyond the grid's ends."""
        return values.clamp_(self.low - self.spacing / 2, self.high + self.spacing / 2)


@cache
def _on_device(codes: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept there, since each upload makes the host wait."""
    return torch.tensor(codes, dtype=torch.float32, device=device)


@dataclass(unsafe_hash=True)  # formats are compared, and serve as keys
class UniformGrid(Grid):
    """Evenly spaced integers. From 2 bits on they are lopsided, so the sign of a scale matters."""

    bits: Width

    def __post_init__(self) -> None:
        super().__init__(CODES[self.bits])
        self.stored_bits = stored_bits(self.bits)

    def nearest(self, values: Tensor) -> Tensor:
        if self.bits == 1:
            return torch.where(values < 0, -1.0, 1.0).to(values.dtype)
        return values.round().clamp_(self.low, self.high)

    def candidates(
        self, codes: Tensor, unrounded: Unrounded, shifts: Shifts, fused: bool = False
    ) -> Spaced:
        if len(self.codes) <= MOST_WHOLE_LEVELS:
            return Spaced(CODES[self.bits])
        if shifts == NEAREST:
            below = torch.where(unrounded.values < codes, codes.clamp_min(self.low + 1) - 1, codes)
            return Pair(range(2), below.clamp_max(self.high - 1).flatten())
        return Spaced(range(-shifts, shifts + 1), codes.flatten())

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        indices = len(self.codes) * torch.rand(shape, generator=generator) - 0.5
        return self.low + self.spacing * indices


class LookupGrid(Grid):
    """Unevenly spaced integers, of which a file stores each one's index."""

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__(levels)
        # Levels change at multiples of a half, so a table by halves rounds without a search.
        halves = torch.arange(2 * self.low, 2 * self.high + 1) / 2 + 0.25
        self._indices = (halves.unsqueeze(1) - torch.tensor(levels)).abs().argmin(1)
        self._rounded = torch.tensor(levels, dtype=torch.float32)[self._indices]

    def nearest(self, values: Tensor) -> Tensor:
        return self._look_up(self._rounded.to(values), values)

    def indices(self, values: Tensor) -> Tensor:
        return self._look_up(self._indices.to(values.device), values)

    def at(self, indices: Tensor) -> Tensor:
        return torch.tensor(self.codes, dtype=torch.int8, device=indices.device)[indices.long()]

    def candidates(
        self, codes: Tensor, unrounded: Unrounded, shifts: Shifts, fused: bool = False
    ) -> Listed:
        middle = self.indices(codes.flatten()).clamp_(1, len(self.codes) - 2)
        choices = torch.stack([self.at(middle + shift) for shift in (-1, 0, 1)])
        return Listed(choices.unsqueeze(1), (choices - unrounded.values.flatten().float()).square())

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return self.at(torch.randint(len(self.codes), shape, generator=generator)).float()

    def _look_up(self, table: Tensor, values: Tensor) -> Tensor:
        halves = values.float().clamp(self.low, self.high).sub_(self.low).mul_(2).int()
        return table.index_select(0, halves.flatten()).view(values.shape)
