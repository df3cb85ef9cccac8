"""A packed embedding or head, and where it belongs among the source's keys."""

from collections.abc import Sequence
from dataclasses import dataclass

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import TABLES
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import Checkpoint, Overlay

TABLE = "table"  # its name in its own file
TABLE_WEIGHT = f"{TABLE}.weight"


@dataclass(frozen=True)
class PackedTable:
    model: BlockModel
    parameters: list[str]  # its names in the model; a tied one's first is the embedding's
    scheme: Quant
    tensors: Checkpoint

    @property
    def replaced(self) -> set[str]:
        """The source's keys that this table stands in for."""
        keys = self.model.source_keys
        return {keys[name] for name in self.parameters if name in keys}


def table_parameters(model: BlockModel, name: str, tied: bool) -> list[str]:
    pairs = zip(TABLES, model.table_names, strict=True)
    return [parameter for table, parameter in pairs if tied or table == name]


def table_keys(model: BlockModel, name: str, tied: bool) -> list[str]:
    """Return the source's keys of a table. A tied one may be stored once or twice."""
    parameters = table_parameters(model, name, tied)
    return [model.source_keys[p] for p in parameters if p in model.source_keys]


def with_tables(base: Checkpoint, tables: Sequence[PackedTable]) -> Checkpoint:
    """Put the tables in, under a source's keys or a GGUF file's, which are the model's names."""
    added = {
        key: (table.tensors, TABLE_WEIGHT)
        for table in tables
        for key in (*table.replaced, *table.parameters)
        if key in base.keys
    }
    return Overlay(base, added, added) if added else base
