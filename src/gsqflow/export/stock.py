"""Giving a slice of an export to stock transformers, and comparing what it loads."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.compressors import decompress_module
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from gsqflow.device import release_host_memory
from gsqflow.export.packed import PackedLayer
from gsqflow.export.writer import Entry, exported_entries, stored_entry, write_weights
from gsqflow.files import link_or_copy
from gsqflow.formats.weight import SMALLEST_SCALE
from gsqflow.log import logger
from gsqflow.models.block_model import BlockModel
from gsqflow.models.building import auto_class
from gsqflow.models.experts.routed import Experts
from gsqflow.models.projection import EXPERT_COUNTS
from gsqflow.models.shape import read_model_config, write_model_config
from gsqflow.models.skeleton import no_dispatch
from gsqflow.models.sources.model_files import NAMED_WEIGHTS, NO_WEIGHTS

# The stock loader gets a few layers in all, and no more of them at once than this many weights.
STOCK_WEIGHTS = 1 << 22
STOCK_ROUNDS = 4
FAILS = "loading fails"
ROUNDING = 2.0**-7  # of a weight that is dequantized into bfloat16


def is_same(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(
        actual.float(), expected.float(), rtol=ROUNDING, atol=SMALLEST_SCALE
    )


def check_stock_loading(
    export: BlockModel, layers: Sequence[PackedLayer]
) -> tuple[str | None, list[int]]:
    """Return what stock transformers gets wrong, if anything, and the layers that it was given."""
    checked: list[int] = []
    for numbers in _rounds(export, layers):
        checked += numbers
        release_host_memory()
        if problem := _misreading(export, numbers):
            break
    return problem, sorted(checked)


def bar_stock_loading(export: BlockModel, reason: str) -> bool:
    """Have `from_pretrained` fail with this reason, and return whether it does.

    Other loaders still read the folder.
    """
    folder = export.folder
    message = f"{NO_WEIGHTS}transformers can't run this model: {reason}. Use gsqflow.load."
    config = read_model_config(folder)
    # `AutoModelForCausalLM` may go by the text's section alone.
    for section in filter(None, (config, config.get("text_config"))):
        section[NAMED_WEIGHTS] = message
    write_model_config(folder, config)
    try:
        _load_stock(export, folder, [])
    except Exception:  # of whichever type this version raises
        return True
    return False


def _misreading(export: BlockModel, numbers: list[int]) -> str | None:
    with TemporaryDirectory(dir=export.folder.parent) as name:
        _write_slice(export, numbers, folder := Path(name))
        try:
            return next(_differences(export, _load_stock(export, folder, numbers), numbers), None)
        # Whatever makes the loader fail, the export is whole, and must not be lost over it.
        except Exception as error:
            logger.info("Stock transformers failed to load a slice of the export", exc_info=True)
            return f"{FAILS} with {type(error).__name__}"  # its text may hold a local path


def _rounds(export: BlockModel, layers: Sequence[PackedLayer]) -> list[list[int]]:
    """Batch the layers to load: one of each kind in any case, then others while there is room."""
    packed = {layer.number: layer for layer in layers}
    kinds: dict[Any, int] = {}
    for number, block in enumerate(export.blocks):
        layer, experts = packed.get(number), export.experts(number)
        names = [*layer.linears, *([experts.local_name] if experts else [])] if layer else []
        schemes = tuple(str(layer and layer.schemes.of(name)) for name in names)
        kinds.setdefault((tuple(dict(block.named_parameters())), tuple(names), schemes), number)
    largest = max(sum(weight.numel() for weight in block.parameters()) for block in export.blocks)
    size = max(1, STOCK_WEIGHTS // largest)
    order = list(dict.fromkeys([*kinds.values(), *reversed(range(len(export.blocks)))]))
    order = order[: max(len(kinds), STOCK_ROUNDS * size)]
    return [order[start : start + size] for start in range(0, len(order), size)]


def _write_slice(export: BlockModel, numbers: list[int], folder: Path) -> None:
    """Write a copy of the export with only these layers, and one slice of their experts."""
    config, checkpoint = read_model_config(export.folder), export.checkpoint
    entries: list[Entry] = []
    for number in numbers:
        experts, plain = export.experts(number), export.block_keys(number)
        kept = experts.slices[0] if experts else range(0)
        if experts:
            plain += [key for (expert, _), key in experts.linear_keys.items() if expert in kept]
            for key in experts.stack_keys.values():
                entries.append(stored_entry(key, checkpoint, key, kept))
            for section in (config, config.get("text_config") or {}):
                section |= {key: len(kept) for key in EXPERT_COUNTS if section.get(key)}
        entries += exported_entries(checkpoint, {key: key for key in plain}, experts)
    write_weights(entries, folder)
    write_model_config(folder, config)
    for path in export.folder.glob("*.py"):
        link_or_copy(path, folder / path.name)


def _load_stock(export: BlockModel, folder: Path, numbers: list[int]) -> Any:
    """Load the way users do, but leave all other modules empty."""
    remote = (
        export.trust_remote_code and read_model_config(folder)["model_type"] not in CONFIG_MAPPING
    )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    wanted = {export.prefix(number).rstrip("."): "cpu" for number in numbers}
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # it would list every tensor that was left out
    try:
        with no_dispatch():
            return auto_class(config).from_pretrained(
                folder,
                device_map={"": "meta"} | wanted,
                ignore_mismatched_sizes=True,  # routers, where the experts are cut
                use_kernels=False,  # which would be fetched from the hub
                trust_remote_code=remote,
            )
    finally:
        transformers_logging.set_verbosity(verbosity)


def _differences(export: BlockModel, loaded: Any, numbers: list[int]) -> Iterator[str]:
    for number in numbers:
        prefix = export.prefix(number)
        with export.block(number) as block:
            expected = dict(block.norms)
            for name, weight in block.weights.items():
                is_turned = isinstance(loaded.get_submodule(prefix + name), Conv1D)
                expected[f"{name}.weight"] = weight.T if is_turned else weight
            if experts := block.experts:
                expected |= _expected_experts(experts, loaded.get_submodule(experts.name))
            for name, weights in expected.items():
                path, _, leaf = f"{prefix}{name}".rpartition(".")
                module = loaded.get_submodule(path)
                if hasattr(module, "weight_packed"):
                    decompress_module(module)  # as the first forward pass does
                if not is_same(getattr(module, leaf), weights):
                    yield f"layer {number}'s {name} loads with other values"


def _expected_experts(experts: Experts, loaded: nn.Module) -> dict[str, Tensor]:
    """For a packed Llama 4, transformers builds a list of linears in the place of its stacks."""
    numbers = experts.slices[0]
    if isinstance(loaded, nn.ModuleList):
        return {
            f"{name}.weight": weights for name, weights in experts.read_linears(numbers).items()
        }
    return {
        f"{experts.local_name}.{stack}": experts.layout.to_module(stack, weights)
        for stack, weights in experts.read(numbers).items()
    }
