"""A compressed-tensors folder, in the `pack-quantized` format, or one of binary factors."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from compressed_tensors import __version__ as compressed_tensors_version
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

from gsqflow.config.values import ROW
from gsqflow.export.folder import FolderExporter, entry_of, write_folder
from gsqflow.export.hf_sizes import OPENING_BYTES, entry_bytes
from gsqflow.export.module_patterns import module_patterns
from gsqflow.export.packed import TABLE_WEIGHT, PackedParts
from gsqflow.export.writer import Entry, exported_entries
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import FACTOR_FORMAT, FACTOR_METHOD

FORMAT = "pack-quantized"


class HfExporter(FolderExporter):
    def write(self, packed: PackedParts, path: Path) -> None:
        entries: list[Entry] = []
        for layer in packed.layers:
            entries += exported_entries(layer.tensors, layer.keys, layer.experts)
        for head in packed.tables:  # of the two tables, loaders take only an untied head
            (key,) = head.replaced
            entries += exported_entries(head.tensors, {TABLE_WEIGHT: key})
        if any(layer.tensors.factored for layer in packed.layers):
            description = {"quant_method": FACTOR_METHOD, "format_version": FACTOR_FORMAT}
        else:
            description = _describe(packed)
        write_folder(packed, entries, {"quantization_config": description}, path)


def hf_bytes_besides(model: BlockModel, keys: Collection[str]) -> int:
    """Return the most that the weight files take, without the source's tensors of these keys."""
    source, total = model.checkpoint, OPENING_BYTES
    for key in set(source.keys) - set(keys):
        total += entry_of(key, source, key).size + entry_bytes(key)
    return total


def _describe(packed: PackedParts) -> dict[str, Any]:
    targets, ignored = module_patterns(packed)
    groups = {
        f"group_{number}": QuantizationScheme(
            targets=patterns,
            weights=QuantizationArgs(
                num_bits=bits,
                type="int",
                symmetric=True,
                strategy="channel" if group_size == ROW else "group",
                group_size=None if group_size == ROW else group_size,
            ),
            format=FORMAT,
        )
        for number, ((bits, group_size), patterns) in enumerate(targets.items())
    }
    config = QuantizationConfig(
        config_groups=groups,
        format=FORMAT,
        quantization_status="compressed",
        ignore=ignored,
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors_version}
