"""The interface of an exporter, which writes packed layers in one format and reads them back."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from gsqflow.export.packed import PackedParts
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import Checkpoint

Metrics = dict[str, Any]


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
        """See that stock transformers reads an export rightly or refuses it, and say which."""
        return None
