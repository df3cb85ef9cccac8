"""A dequantized copy: the source's keys, shapes and types, with our weights."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

from gsqflow.export.folder import FolderExporter, entry_of, write_folder
from gsqflow.export.packed import TABLE_WEIGHT, PackedLayer, PackedParts
from gsqflow.export.writer import Entry, dense_entry
from gsqflow.models.experts.routed import packed_experts
from gsqflow.models.sources.checkpoint import CPU


class DenseExporter(FolderExporter):
    def write(self, packed: PackedParts, path: Path) -> None:
        source = packed.original.checkpoint
        entries: list[Entry] = []
        for layer in packed.layers:
            stacks = layer.experts.stack_keys if layer.experts else {}
            for name, key in (layer.other_keys if stacks else layer.keys).items():
                entries.append(entry_of(key, layer.tensors, name, like=source))
            for stack, key in stacks.items():
                read = partial(_stack, layer, stack)
                entries.append(dense_entry(key, source.dtype(key), source.shape(key), read))
        for table in packed.tables:
            keys = sorted(table.replaced)
            entries += [entry_of(key, table.tensors, TABLE_WEIGHT, source) for key in keys]
        write_folder(packed, entries, {}, path)


def _stack(layer: PackedLayer, stack: str) -> Iterator[Tensor]:
    experts = layer.experts
    assert experts
    for numbers in experts.slices:
        weights = packed_experts(layer.tensors, experts.local_name, CPU)(numbers)[stack]
        yield experts.as_stored(stack, weights)
