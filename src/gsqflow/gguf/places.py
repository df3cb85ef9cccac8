"""Where a converter's GGUF file keeps the model's weights. Free of torch.

A weight goes by its name in the model, and an expert's by the name that it has in a packed layer.
"""

import math
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel


class Weight(BaseModel):
    """One of the model's matrices or norms."""

    layer: int | None  # the embedding and the head are in none
    module: str  # as the config names it: a linear, a layer's experts, or a table
    shape: list[int]

    @property
    def is_norm(self) -> bool:
        return len(self.shape) == 1

    def __str__(self) -> str:
        return f"the {self.module}" if self.layer is None else f"layer {self.layer}'s {self.module}"


class Piece(BaseModel):
    """Consecutive rows of a file's tensor that come from one weight."""

    weight: str
    count: int
    order: list[int] | None = None  # the weight's rows, unless they are its first ones, in order

    @property
    def rows(self) -> slice | list[int]:
        return self.order or slice(self.count)


class Placed(BaseModel):
    """A file's tensor that holds nothing but our weights."""

    shape: list[int]
    size: int
    pieces: list[Piece]
    columns: list[int] | None = None  # the weight's, where the converter has reordered them
    offset: float = 0  # what the converter has added to a norm

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def run(self) -> int:
        """How many columns stay together. A type's blocks must lie within such runs."""
        columns = self.columns or range(self.shape[-1])
        starts = (n for n in range(1, len(columns)) if columns[n] != columns[n - 1] + 1)
        return math.gcd(len(columns), *starts)


Module = tuple[int | None, str]  # a layer, and a weight's `module`


class Places(BaseModel):
    format: Literal[1, 2] = 2  # in 1, equal matrices may have changed places
    file_bytes: int  # of an export in which nothing is replaced
    weights: dict[str, Weight]  # also those that weren't found
    tensors: dict[str, Placed]  # by their names in the file

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(), "utf-8")

    @cached_property
    def found(self) -> set[str]:
        return {piece.weight for tensor in self.tensors.values() for piece in tensor.pieces}

    @cached_property
    def missing(self) -> list[Weight]:
        return [weight for name, weight in self.weights.items() if name not in self.found]

    def joined(self) -> list[tuple[list[Module], list[Placed]]]:
        """Return the modules that must share a type, since they share tensors, with those."""
        groups: list[tuple[list[Module], list[Placed]]] = []
        for tensor in self.tensors.values():
            weights = [self.weights[piece.weight] for piece in tensor.pieces]
            if weights[0].is_norm:
                continue
            modules = list(dict.fromkeys((weight.layer, weight.module) for weight in weights))
            tensors = [tensor]
            for group in [other for other in groups if not set(other[0]).isdisjoint(modules)]:
                groups.remove(group)
                modules, tensors = list(dict.fromkeys(group[0] + modules)), group[1] + tensors
            groups.append((modules, tensors))
        return groups
