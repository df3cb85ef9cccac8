"""A compressed-tensors folder, in the `pack-quantized` format, or one of binary factors."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__ as compressed_tensors_version
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor

from gsqflow.config.values import ROW
from gsqflow.export.folder import entry_of, write_folder
from gsqflow.export.layers import PackedLayer
from gsqflow.export.module_patterns import module_patterns
from gsqflow.export.packed_tables import TABLE_WEIGHT, PackedTable
from gsqflow.export.writer import Entry, stored_entry
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.joint import joint_key, usual_keys
from gsqflow.models.experts.routed import Experts
from gsqflow.models.sources.checkpoint import FACTOR_FORMAT, FACTOR_METHOD, Checkpoint

FORMAT = "pack-quantized"
ENTRY_BYTES = 128  # the most that a tensor takes in a file's header, besides its key


def export_hf(
    model: BlockModel, layers: Sequence[PackedLayer], tables: Sequence[PackedTable], target: Path
) -> None:
    """Of the two tables, loaders take only an untied head."""
    entries: list[Entry] = []
    for layer in layers:
        keys = layer.other_keys | layer.expert_keys
        own = [each for name, key in keys.items() for each in _entries(layer.tensors, name, key)]
        entries += as_exported(own, layer.experts)
    for head in tables:
        entries += _entries(head.tensors, TABLE_WEIGHT, *head.replaced)
    factored = any(layer.tensors.factored for layer in layers)
    ours = {"quant_method": FACTOR_METHOD, "format_version": FACTOR_FORMAT}
    description = ours if factored else _describe(model, layers, tables)
    write_folder(model, [*layers, *tables], entries, {"quantization_config": description}, target)


def as_exported(entries: list[Entry], experts: Experts | None) -> list[Entry]:
    """Return a layer's entries, with interleaved experts (gpt-oss's) joined as vLLM takes them."""
    if not experts or not experts.layout.is_interleaved:
        return entries
    by_key, exported = {each.key: each for each in entries}, []
    for key in dict.fromkeys(map(joint_key, by_key)):
        parts = [by_key[each] for each in usual_keys(key)]
        entry = replace(parts[0], key=key)
        if len(parts) > 1:
            shape = [len(parts) * entry.shape[0], *entry.shape[1:]]
            entry = replace(entry, shape=shape, read=partial(_interleaved, parts))
        exported.append(entry)
    return exported


def hf_bytes_besides(model: BlockModel, keys: Collection[str]) -> int:
    """Return the most that the weight files take, without the source's tensors of these keys."""
    source, total = model.checkpoint, ENTRY_BYTES * 64  # for the opening of each file
    for key in set(source.keys) - set(keys):
        total += entry_of(key, source, key).size + len(key) + ENTRY_BYTES
    return total


def packed_entry_bytes(key: str) -> int:
    """Return the most that a packed matrix takes, besides its codes and scales."""
    return 3 * (len(key) + ENTRY_BYTES) + 16


def _entries(tensors: Checkpoint, name: str, key: str) -> Iterator[Entry]:
    for stored in tensors.parts(name):
        yield stored_entry(key + stored.removeprefix(name), tensors, stored)


def _interleaved(parts: Sequence[Entry]) -> Iterator[Tensor]:
    yield torch.stack([torch.cat([*each.read()]) for each in parts], dim=1).flatten(0, 1)


def _describe(
    model: BlockModel, layers: Sequence[PackedLayer], tables: Sequence[PackedTable]
) -> dict[str, Any]:
    targets, ignored = module_patterns(model, layers, tables)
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
