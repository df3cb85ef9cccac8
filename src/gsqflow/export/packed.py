"""A run's packed layers and tables, and where their tensors belong among the source's keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import PER_LAYER, TABLES
from gsqflow.config.schemes import Schemes
from gsqflow.gguf.names import per_layer_parameter
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routed import Experts, expert_name
from gsqflow.models.sources.checkpoint import Checkpoint, Overlay

TABLE = "table"  # an embedding's or a head's name in its own file
TABLE_WEIGHT = f"{TABLE}.weight"


@dataclass(frozen=True)
class PackedLayer:
    model: BlockModel
    schemes: Schemes
    tensors: Checkpoint  # by name within the block

    @property
    def number(self) -> int:
        return self.schemes.layer

    @cached_property
    def experts(self) -> Experts | None:
        """The layer's routed experts, if they are quantized."""
        experts = self.model.experts(self.number)
        return experts if experts and self.schemes.of(experts.local_name) else None

    @cached_property
    def expert_keys(self) -> dict[str, str]:
        """The export's key for each expert's linears, by their keys in the packed layer."""
        if not (experts := self.experts):
            return {}
        # A source that stacks its experts has no keys for them, so they go below its block's.
        marker = f".{self.number}."
        block = experts.keys[0].partition(marker)[0] + marker
        names = {
            place: f"{expert_name(experts.local_name, *place)}.weight" for place in experts.places
        }
        return {name: experts.linear_keys.get(place, block + name) for place, name in names.items()}

    @cached_property
    def other_keys(self) -> dict[str, str]:
        """The export's key for each other linear and each norm, by their keys in the layer."""
        names = (name for name in self.tensors.keys if name not in self.expert_keys)
        return {name: self.model.source_key(self.number, name) for name in names}

    @property
    def keys(self) -> dict[str, str]:
        return self.other_keys | self.expert_keys

    @property
    def linears(self) -> list[str]:
        """The quantized linears that are no experts', in the block's order."""
        names = (name for name, _ in self.model.blocks[self.number].named_modules())
        return [name for name in names if f"{name}.weight" in self.tensors.quantized]

    @property
    def replaced(self) -> set[str]:
        """The source's keys that this layer stands in for."""
        return {*self.other_keys.values(), *(self.experts.keys if self.experts else ())}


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
    if name == PER_LAYER:
        return [*filter(None, [per_layer_parameter(model.source_keys)])]
    pairs = zip(TABLES, model.table_names, strict=True)
    return [parameter for table, parameter in pairs if tied or table == name]


def table_keys(model: BlockModel, name: str, tied: bool) -> list[str]:
    """Return the source's keys of a table. A tied one may be stored once or twice."""
    parameters = table_parameters(model, name, tied)
    return [model.source_keys[p] for p in parameters if p in model.source_keys]


@dataclass(frozen=True)
class PackedParts:
    """The original model, and the quantized parts that take the place of its own."""

    original: BlockModel
    layers: Sequence[PackedLayer]
    tables: Sequence[PackedTable] = ()

    @cached_property
    def replaced(self) -> set[str]:
        parts: list[PackedLayer | PackedTable] = [*self.layers, *self.tables]
        return {key for part in parts for key in part.replaced}

    def by_name(self) -> dict[str, tuple[Checkpoint, str]]:
        """Return where each matrix and norm is, and its key there, by its name in the model."""
        sources = {table.parameters[0]: (table.tensors, TABLE_WEIGHT) for table in self.tables}
        for layer in self.layers:
            prefix = self.original.prefix(layer.number)
            sources |= {prefix + name: (layer.tensors, name) for name in layer.tensors.keys}
        return sources

    def carried_keys(self) -> list[str]:
        """Return the source's keys of the tensors that stay as they are."""
        return [key for key in self.original.checkpoint.keys if key not in self.replaced]

    def over(self, base: Checkpoint) -> Checkpoint:
        """Return what an export would hold, without writing one.

        `base` has the source's keys, or a GGUF file's, which are the model's names.
        """
        added = {
            key: (table.tensors, TABLE_WEIGHT)
            for table in self.tables
            for key in (*table.replaced, *table.parameters)
            if key in base.keys
        }
        for layer in self.layers:
            added |= {key: (layer.tensors, name) for name, key in layer.keys.items()}
        return Overlay(base, self.replaced, added)
