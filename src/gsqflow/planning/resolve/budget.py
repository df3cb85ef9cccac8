"""What `target_bits` and `allocation` leave to decide, settled as far as config.json allows."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

from gsqflow.config import allocation_file
from gsqflow.config.groups import grouped
from gsqflow.config.schema import Chosen, Config
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import exports_of
from gsqflow.formats.widths import Width, budget_bits, stored_bits
from gsqflow.gguf.type_file import read_type_file
from gsqflow.models.projection import LISTED
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers, projected_names


def layer_bits(config: Config, layer: int) -> Width | None:
    """Return the bits that an override sets for a whole layer, which `target_bits` then keeps."""
    bits = config.recipe(layer).quant.bits
    return bits if bits != config.quant.bits else None


def fixed_bits(config: Config, layer: int, modules: Collection[str]) -> Width | None:
    """Return a group's bits if the config sets them for any of its linears, and None if free."""
    return Schemes.of_layer(config, layer).fixed_bits(modules, bool(layer_bits(config, layer)))


def with_allocation_file(config: Config) -> Config:
    """Put what the file says into the keys that say the same."""
    if not isinstance(config.allocation, str):
        return config
    if (entries := read_type_file(Path(config.allocation))) is not None:
        later = {
            pattern: entries[pattern] for pattern in entries if pattern not in config.tensor_types
        }
        changes = {"allocation": None, "tensor_types": config.tensor_types | later}
        return config.model_copy(update=changes)
    chosen = allocation_file.read_allocation(Path(config.allocation))
    return config.model_copy(update={"allocation": None}).with_allocation(chosen)


def settle_allocation(config: Config, shape: ModelShape) -> Config:
    """Give routed experts their bits, and check the budget."""
    if shape.text_family in LISTED:
        check_allocation(config, projected_names(shape))
    return _with_experts_bits(config, shape, config.target_bits) if config.target_bits else config


def check_allocation(config: Config, names: Mapping[int, Collection[str]]) -> None:
    """Refuse an entry that names nothing, given each layer's modules."""
    for layer, entries in config.allocated.items():
        if layer not in names:
            raise GsqflowError(f"allocation: layer {layer}: the layers are 0 to {max(names)}.")
        groups = grouped(names[layer])
        known = exports_of(config.export)[0].stored_alike(names[layer])
        if unknown := sorted(entries.keys() - groups.keys() - known.keys()):
            raise GsqflowError(
                f"allocation: layer {layer} has no group {unknown[0]}. It has {', '.join(groups)}."
            )


def _with_experts_bits(config: Config, shape: ModelShape, target: float) -> Config:
    """Stock loaders need one width for the experts of all layers: they get the most that fits."""
    weights = spent = free = 0
    experts: dict[int, str] = {}
    for layer, choice in choose_layers(config, shape).items():
        sizes = {name: math.prod(shape.linears(layer)[name]) for name in choice.linears}
        if choice.experts and shape.experts:
            sizes[shape.experts.module] = shape.experts.count * shape.expert_weights
        for name, group in grouped(sizes).items():
            count = sum(sizes[module] for module in group)
            weights += count
            if bits := fixed_bits(config, layer, group):
                spent += count * stored_bits(config.quant.with_bits(bits).bits)
            elif shape.experts and name == shape.experts.module:
                experts[layer] = name
            else:
                free += count
    routed = len(experts) * shape.expert_weights * (shape.experts.count if shape.experts else 0)
    narrowest = config.probe.bits[0]
    left = budget_bits(target, weights) - spent - narrowest * free
    fitting = [bits for bits in config.probe.bits if bits * routed <= left]
    if not fitting:
        least = math.ceil(1000 * (spent + narrowest * (free + routed)) / weights) / 1000
        raise GsqflowError(
            f"target_bits is {target:g}, but the least that this config allows is {least:g}. It "
            "counts stored codes without their scales, and 1-bit and ternary codes are stored in 2."
        )
    return config.with_allocation(
        Chosen(bits={n: {own: fitting[-1]} for n, own in experts.items()})
    )
