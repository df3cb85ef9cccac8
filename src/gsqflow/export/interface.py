"""What an export is given, and what it does with that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gsqflow.export.layers import PackedLayer
from gsqflow.export.packed_tables import PackedTable
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import Checkpoint

Metrics = dict[str, Any]


@dataclass(frozen=True)
class PackedParts:
    """The original model, and the quantized parts that take the place of its own."""

    original: BlockModel
    layers: Sequence[PackedLayer]
    tables: Sequence[PackedTable] = ()

    def carried_keys(self) -> list[str]:
        """Return the source's keys of the tensors that stay as they are."""
        parts: list[PackedLayer | PackedTable] = [*self.layers, *self.tables]
        replaced = set().union(*(part.replaced for part in parts))
        return [key for key in self.original.checkpoint.keys if key not in replaced]


class Exporter(ABC):
    """Writes and reads what one `Export` of declarations.py declares."""

    @abstractmethod
    def write(self, packed: PackedParts, path: Path) -> None: ...

    @abstractmethod
    def read(self, path: Path, original: BlockModel) -> Checkpoint:
        """Return all weights of the model that an export stands for."""

    @abstractmethod
    def verify(self, packed: PackedParts, path: Path) -> Metrics:
        """Read a new export back, and refuse it unless it holds the packed weights.

        Return its `model_bytes`, and its `bits_per_weight` if those aren't the packed layers'.
        """

    def check_in_transformers(self, packed: PackedParts, path: Path) -> Metrics | None:
        """Return what stock transformers makes of an export that is meant for it."""
        return None

    def check_in_engine(
        self, path: Path, model: BlockModel, tokenizer: Any, windows: Tensor, scratch: Path
    ) -> Metrics:
        """Compare an installed engine's logits with those of `model`, which is the export read."""
        return {}
