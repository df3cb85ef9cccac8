"""A compressed-tensors folder, in the `pack-quantized` format, or one of binary factors."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compressed_tensors import __version__ as compressed_tensors_version
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import nn

from gsqflow.config.values import ROW
from gsqflow.export.folder import carried_keys, write_folder
from gsqflow.export.layers import PackedLayer
from gsqflow.export.writer import Entry, stored_entry
from gsqflow.formats.widths import stored_bits
from gsqflow.models.adapter import BlockModel
from gsqflow.models.checkpoint import FACTOR_FORMAT, FACTOR_METHOD

Packing = tuple[int, int | str]  # stored bits, and the group size
FORMAT = "pack-quantized"


def export_hf(model: BlockModel, layers: Sequence[PackedLayer], target: Path) -> None:
    entries = (each for layer in layers for each in _entries(layer))
    factored = any(layer.tensors.factored for layer in layers)
    ours = {"quant_method": FACTOR_METHOD, "format_version": FACTOR_FORMAT}
    description = ours if factored else _describe(model, layers)
    write_folder(model, layers, entries, {"quantization_config": description}, target)


def _entries(layer: PackedLayer) -> Iterator[Entry]:
    for name, key in (layer.other_keys | layer.expert_keys).items():
        for stored in layer.tensors.parts(name):
            yield stored_entry(key + stored.removeprefix(name), layer.tensors, stored)


def _describe(model: BlockModel, layers: Sequence[PackedLayer]) -> dict[str, Any]:
    targets = _targets(model, layers)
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
            model, layers, [each for patterns in targets.values() for each in patterns]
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
        size = scheme.group_within(0) or ROW
        owners[stored_bits(scheme.bits), size][pattern].append(str(layer.number))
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


def _ignored(model: BlockModel, layers: Sequence[PackedLayer], targets: list[str]) -> list[str]:
    """List the dense linears, with those that only the checkpoint has and a target would match."""
    packed = {model.prefix(layer.number) + name for layer in layers for name in layer.linears}
    linears = (name for name, part in model.model.named_modules() if isinstance(part, nn.Linear))
    targeted = re.compile("|".join(target.removeprefix("re:") for target in targets))
    carried = (key.removesuffix(".weight") for key in carried_keys(model, layers))
    names = [*(name for name in linears if name not in packed), *filter(targeted.match, carried)]
    return list(dict.fromkeys(names))
