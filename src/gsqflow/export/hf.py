"""A compressed-tensors folder that stock transformers loads."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from compressed_tensors import __version__ as compressed_tensors_version
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor

from gsqflow.config.schema import Quant
from gsqflow.files import write_json
from gsqflow.models.adapter import BlockModel
from gsqflow.models.block import find_linears
from gsqflow.planning.sources import EXTRA_FILES, INDEX, TOKENIZER_FILES, WEIGHTS, matching
from gsqflow.quant.packing import PACKED_PARTS
from gsqflow.tensor_files import save_tensors

FORMAT = "pack-quantized"
SHARD_BYTES = 2 << 30  # a shard is held in memory until it is written


def export_hf(
    model: BlockModel,
    schemes: dict[int, Quant],
    read_packed: Callable[[int], dict[str, Tensor]],
    target: Path,
) -> None:
    """Write `model` with the layers in `schemes` replaced by their packed tensors."""
    target.mkdir()
    _write_shards(_tensors(model, schemes, read_packed), target)
    config = json.loads((model.folder / "config.json").read_text("utf-8"))
    write_json(target / "config.json", config | {"quantization_config": _describe(model, schemes)})
    for path in matching(model.folder, TOKENIZER_FILES + EXTRA_FILES):
        copy = target / path.relative_to(model.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _tensors(
    model: BlockModel, layers: Iterable[int], read_packed: Callable[[int], dict[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor under the source's key. What we didn't quantize is carried over."""
    replaced = set()
    for layer in layers:
        for name, tensor in read_packed(layer).items():
            module, _, part = name.rpartition(".")
            source = model.source_key(layer, f"{module}.weight")
            replaced.add(source)
            yield source.removesuffix("weight") + part if part in PACKED_PARTS else source, tensor
    for key in sorted(set(model.checkpoint.keys) - replaced):
        yield key, model.checkpoint.read(key)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], target: Path) -> None:
    shard_keys: list[list[str]] = []
    total = 0
    for shard in _shards(tensors):
        save_tensors(target / str(len(shard_keys)), shard)
        shard_keys.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    count = len(shard_keys)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shard_keys):
        name = WEIGHTS if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (target / str(number)).rename(target / name)
        weight_map |= dict.fromkeys(keys, name)
    if count > 1:
        write_json(target / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[key] = tensor
        size += tensor.nbytes
    yield shard


def _describe(model: BlockModel, schemes: dict[int, Quant]) -> dict[str, Any]:
    layers_by_scheme = defaultdict(list)
    for layer, scheme in schemes.items():
        layers_by_scheme[scheme.bits, scheme.group_size].append(layer)
    groups = {
        f"group_{number}": QuantizationScheme(
            targets=_targets(model, layers),
            weights=QuantizationArgs(
                num_bits=bits, type="int", symmetric=True, strategy="group", group_size=group_size
            ),
            format=FORMAT,
        )
        for number, ((bits, group_size), layers) in enumerate(layers_by_scheme.items())
    }
    quantized = tuple(f"{model.blocks_name}.{layer}." for layer in schemes)
    config = QuantizationConfig(
        config_groups=groups,
        format=FORMAT,
        quantization_status="compressed",
        ignore=[name for name in find_linears(model.model) if not name.startswith(quantized)],
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors_version}


def _targets(model: BlockModel, layers: list[int]) -> list[str]:
    """Match by suffix, since each serving engine prefixes the blocks' names in its own way."""
    owners = defaultdict(list)
    for layer in layers:
        for name in find_linears(model.blocks[layer]):
            owners[name].append(str(layer))
    blocks = re.escape(model.blocks_name.rpartition(".")[2])
    return [
        rf"re:(.*\.)?{blocks}\.({'|'.join(numbers)})\.{re.escape(name)}$"
        for name, numbers in owners.items()
    ]
