"""Factors for the columns of a block's linears, which whatever feeds those columns undoes.

The weights of a group share a scale, so a few large columns coarsen all the others. A block with
evened-out columns computes the same function, and loses less to rounding.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

COLUMNS, ROWS, GAINS = "columns", "rows", "gains"
QUIET_INPUT = 0.1  # of the mean, added to each input's mean square, since other text may use it


def by_mean(values: Tensor) -> Tensor:
    return values / values.mean().clamp_min(torch.finfo(values.dtype).tiny)


def expected_squares(measured: Tensor) -> Tensor:
    """Return the relative mean squares of a linear's inputs that any text may have."""
    return by_mean(measured) + QUIET_INPUT


@dataclass(frozen=True)
class ColumnScales:
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # the factors, by linear
    rows: Mapping[str, Tensor] = field(default_factory=dict)  # likewise, where one feeds another
    gains: dict[str, Tensor] = field(default_factory=dict)  # the new ones, by parameter

    def scaled(self, linear: str, weight: Tensor) -> Tensor:
        weight = weight * self.columns[linear] if linear in self.columns else weight
        return weight * self.rows[linear].unsqueeze(1) if linear in self.rows else weight

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        merged: dict[str, dict[str, Tensor]] = {COLUMNS: {}, ROWS: {}, GAINS: {}}
        for part in parts:
            for kind, tensors in merged.items():
                tensors |= getattr(part, kind)
        return cls(**merged)

    @staticmethod
    def tensors(parts: Iterable["ColumnScales"]) -> dict[str, Tensor]:
        """Name the tensors of a block's `parts`, each of which holds without the others."""
        return {
            f"{number}/{kind}/{name}": tensor.clone()
            for number, part in enumerate(parts)
            for kind, tensors in vars(part).items()
            for name, tensor in tensors.items()
        }

    @classmethod
    def among(cls, tensors: Mapping[str, Tensor], linears: Collection[str]) -> Self:
        """Join those of the stored parts that change no linears but these."""
        parts: dict[str, dict[str, dict[str, Tensor]]] = {}
        for key, tensor in tensors.items():
            number, kind, name = key.split("/")
            parts.setdefault(number, {}).setdefault(kind, {})[name] = tensor
        every = (cls(**kinds) for kinds in parts.values())
        return cls.joined(part for part in every if {*part.columns, *part.rows} <= set(linears))
