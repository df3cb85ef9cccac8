"""A compressed-tensors folder, in the `pack-quantized` format, or one of binary factors."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from compressed_tensors import __version__ as compressed_tensors_version
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import nn

from gsqflow.config.recipe import Quant
from gsqflow.config.values import ROW
from gsqflow.export.folder import carried_keys, entry_of, write_folder
from gsqflow.export.layers import PackedLayer
from gsqflow.export.token_tables import TABLE_WEIGHT, PackedTable
from gsqflow.export.writer import Entry, stored_entry
from gsqflow.formats.widths import stored_bits
from gsqflow.models.adapter import BlockModel
from gsqflow.models.checkpoint import FACTOR_FORMAT, FACTOR_METHOD, Checkpoint

Packing = tuple[int, int | str]  # stored bits, and the group size
FORMAT = "pack-quantized"
ENTRY_BYTES = 128  # the most that a tensor takes in a file's header, besides its key


def export_hf(
    model: BlockModel, layers: Sequence[PackedLayer], tables: Sequence[PackedTable], target: Path
) -> None:
    """Of the two tables, loaders take only an untied head."""
    entries = [
        each
        for layer in layers
        for name, key in (layer.other_keys | layer.expert_keys).items()
        for each in _entries(layer.tensors, name, key)
    ]
    for head in tables:
        entries += _entries(head.tensors, TABLE_WEIGHT, *head.replaced)
    factored = any(layer.tensors.factored for layer in layers)
    ours = {"quant_method": FACTOR_METHOD, "format_version": FACTOR_FORMAT}
    description = ours if factored else _describe(model, layers, tables)
    write_folder(model, [*layers, *tables], entries, {"quantization_config": description}, target)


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


def _packing(scheme: Quant) -> Packing:
    return stored_bits(scheme.bits), scheme.group_within(0) or ROW


def _describe(
    model: BlockModel, layers: Sequence[PackedLayer], tables: Sequence[PackedTable]
) -> dict[str, Any]:
    targets = _targets(model, layers)
    for head in tables:
        name = head.parameters[0].split(".")[-2]
        targets.setdefault(_packing(head.scheme), []).append(f"re:.*{name}$")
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
        ignore=_ignored(
            model, layers, tables, [each for patterns in targets.values() for each in patterns]
        ),
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors_version}


def _targets(model: BlockModel, layers: Sequence[PackedLayer]) -> dict[Packing, list[str]]:
    """Match by suffix, since each serving engine prefixes the blocks' names in its own way."""
    # Routed experts go first: transformers gives them the first scheme whose targets say "experts".
    modules = [
        *(
            (layer, layer.experts.local_name, _experts_pattern(layer))
            for layer in layers
            if layer.experts
        ),
        *((layer, name, re.escape(name)) for layer in layers for name in layer.linears),
    ]
    owners: dict[Packing, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for layer, name, pattern in modules:
        scheme = layer.scheme(name)
        assert scheme
        owners[_packing(scheme)][pattern].append(str(layer.number))
    blocks = re.escape(model.blocks_name.rpartition(".")[2])
    return {
        scheme: [
            rf"re:(.*\.)?{blocks}\.({'|'.join(numbers)})\.{name}$"
            for name, numbers in names.items()
        ]
        for scheme, names in owners.items()
    }


def _experts_pattern(layer: PackedLayer) -> str:
    """Match the linears of every expert, under whatever names the checkpoint gives them."""
    key = next(iter(layer.expert_keys.values())).partition(f".{layer.number}.")[2]
    return re.escape(key.rsplit(".", 3)[0]) + r"\.\d+\.\w+"


def _ignored(
    model: BlockModel,
    layers: Sequence[PackedLayer],
    tables: Sequence[PackedTable],
    targets: list[str],
) -> list[str]:
    """List the dense linears, with those that only the checkpoint has and a target would match."""
    packed = {model.prefix(layer.number) + name for layer in layers for name in layer.linears}
    packed |= {head.parameters[0].removesuffix(".weight") for head in tables}
    linears = (name for name, part in model.model.named_modules() if isinstance(part, nn.Linear))
    targeted = re.compile("|".join(target.removeprefix("re:") for target in targets))
    carried = (key.removesuffix(".weight") for key in carried_keys(model, [*layers, *tables]))
    names = [*(name for name in linears if name not in packed), *filter(targeted.match, carried)]
    return list(dict.fromkeys(names))
