"""The codes that a format allows: how to round to them, and which ones training chooses among."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.formats.widths import Width, grid_codes, stored_bits

MOST_WHOLE_LEVELS = 4  # a larger grid is trained as shifts from the initial code


@dataclass(frozen=True)
class Candidates:
    """What training may make of some flat weights' codes."""

    # Evenly spaced values for every weight, or a list of `[candidates, vectors, vector size]`.
    choices: range | Tensor
    origins: Tensor | None = None  # the codes that evenly spaced choices are added to

    def __len__(self) -> int:
        return len(self.choices)

    @property
    def vector(self) -> int:
        """The weights that are chosen together."""
        return 1 if isinstance(self.choices, range) else self.choices.shape[-1]

    def values(self, device: torch.device, vectors: slice = slice(None)) -> Tensor:
        """Return the choices of these vectors in float32, without the origins."""
        if isinstance(choices := self.choices, range):
            return torch.arange(choices.start, choices.stop, choices.step, device=device).float()
        return choices[:, vectors].float()

    def pick(self, places: Tensor) -> Tensor:
        """Return the flat float32 codes, given each vector's place among its candidates."""
        values = self.values(places.device)
        if isinstance(self.choices, range):
            return self.around_origins(values[places])
        return values.take_along_dim(places.view(1, -1, 1), 0).flatten()

    def around_origins(self, values: Tensor) -> Tensor:
        return values if self.origins is None else values + self.origins


class Grid(ABC):
    """Its methods take weights over their scales, with whole vectors along the last dimension."""

    @property
    @abstractmethod
    def codes(self) -> Sequence[int]:
        """Every value that one weight's code can take, ascending."""

    @property
    @abstractmethod
    def stored_bits(self) -> int:
        """The width of a code in a packed layer."""

    @abstractmethod
    def nearest(self, values: Tensor) -> Tensor:
        """Round to codes, in the type of `values`."""

    @abstractmethod
    def candidates(self, codes: Tensor, unrounded: Tensor, shifts: int) -> Candidates:
        """Return up to `2 * shifts + 1` candidates, or all of a small grid, for flat weights."""

    @abstractmethod
    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Return values on the host that round to each code with the same probability."""

    @property
    def vector(self) -> int:
        """The weights that are rounded together."""
        return 1

    @property
    def low(self) -> int:
        return self.codes[0]

    @property
    def high(self) -> int:
        return self.codes[-1]

    @property
    def spacing(self) -> float:
        """The mean distance between neighbouring codes."""
        return (self.high - self.low) / (len(self.codes) - 1)

    @property
    def is_symmetric(self) -> bool:
        return self.low == -self.high

    def confine(self, values: Tensor) -> Tensor:
        """Clamp in place to half a step beyond the grid's ends."""
        return values.clamp_(self.low - self.spacing / 2, self.high + self.spacing / 2)


@dataclass(frozen=True)
class UniformGrid(Grid):
    """Evenly spaced integers. From 2 bits on they are lopsided, so the sign of a scale matters."""

    bits: Width  # 1, "ternary", 2, 3 or 4

    @property
    def codes(self) -> range:
        return grid_codes(self.bits)

    @property
    def stored_bits(self) -> int:
        return stored_bits(self.bits)

    def nearest(self, values: Tensor) -> Tensor:
        if self.bits == 1:
            return torch.where(values < 0, -1.0, 1.0).to(values.dtype)
        return values.round().clamp_(self.low, self.high)

    def candidates(self, codes: Tensor, unrounded: Tensor, shifts: int) -> Candidates:
        if len(self.codes) > MOST_WHOLE_LEVELS:
            return Candidates(range(-shifts, shifts + 1), codes)
        return Candidates(self.codes)

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        places = len(self.codes) * torch.rand(shape, generator=generator) - 0.5
        return self.low + self.codes.step * places
