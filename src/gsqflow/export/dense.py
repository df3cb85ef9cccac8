"""A dequantized copy: the source's keys, shapes and types, with our weights."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

from gsqflow.export.folder import FolderExporter, entry_of, write_folder
from gsqflow.export.packed import TABLE_WEIGHT, PackedLayer, PackedParts
from gsqflow.export.writer import Entry, dense_entry
from gsqflow.models.experts.routed import Experts, packed_experts
from gsqflow.models.sources.checkpoint import CPU


class DenseExporter(FolderExporter):
    def write(self, packed: PackedParts, path: Path) -> None:
        source = packed.original.checkpoint
        entries = [entry for layer in packed.layers for entry in _entries(layer)]
        for table in packed.tables:
            keys = sorted(table.replaced)
            entries += [entry_of(key, table.tensors, TABLE_WEIGHT, source) for key in keys]
        write_folder(packed, entries, {}, path)


def _entries(layer: PackedLayer) -> Iterator[Entry]:
    source, experts = layer.model.checkpoint, layer.experts
    stacked = experts is not None and bool(experts.stack_keys)
    for name, key in (layer.other_keys | ({} if stacked else layer.expert_keys)).items():
        yield entry_of(key, layer.tensors, name, like=source)
    if experts:
        for stack, key in experts.stack_keys.items():
            read = partial(_stack, layer, experts, stack)
            yield dense_entry(key, source.dtype(key), source.shape(key), read)


def _stack(layer: PackedLayer, experts: Experts, stack: str) -> Iterator[Tensor]:
    for numbers in experts.slices:
        weights = packed_experts(layer.tensors, experts.local_name, CPU)(numbers)[stack]
        yield experts.as_stored(stack, weights)
