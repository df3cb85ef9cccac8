"""What a config quantizes, and to how many bits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise

from gsqflow.config.patterns import NEVER_QUANTIZED, concerns, full_name, matches
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Config, Include
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TRAINABLE, UNQUANTIZED
from gsqflow.models.projection import LISTED
from gsqflow.models.shape import ModelShape


@dataclass(frozen=True)
class LayerChoice:
    linears: dict[str, Quant]  # by projected name; routed experts aren't among them
    experts: Quant | None


def patterns_of(config: Config, layer: int, with_bits: bool = True) -> Patterns:
    """Return the patterns for a layer's keys, which are only those that can touch it."""
    rules = [rule for rule in config.include if concerns(rule.pattern, layer)]
    excluded = set(config.exclude) - {"embed_tokens", "lm_head"}  # which lie in no layer
    return Patterns(
        include=[rule if with_bits else Include(pattern=rule.pattern) for rule in rules],
        exclude=sorted(pattern for pattern in excluded if concerns(pattern, layer)),
        formats=config.formats.get(layer, {}),
        named=config.named_types(layer),
        allocation=config.allocated.get(layer, {}) if with_bits else {},
    )


def choose_layers(config: Config, shape: ModelShape) -> dict[int, LayerChoice]:
    """Return the layers that have something to quantize."""
    names = projected_names(shape)
    if shape.text_family in LISTED:
        check_patterns(config, names)
    # In another family, a name that the projection lacks may well be in the model.
    unknown = [rule.pattern for rule in config.include if not _is_matched(rule.pattern, names)]

    def choice(layer: int) -> LayerChoice:
        schemes = Schemes.of_layer(config, layer)
        linears = schemes.chosen(shape.linears(layer))
        excluded = any(matches(pattern, layer, "") for pattern in config.exclude)
        if not linears and not excluded and any(concerns(each, layer) for each in unknown):
            linears = dict.fromkeys(shape.linears(layer), config.recipe(layer).quant)
        experts = shape.experts_of(layer)
        return LayerChoice(linears, schemes.of(experts.module) if experts else None)

    choices = ((layer, choice(layer)) for layer in range(config.start_layer, shape.layers))
    chosen = dict(islice(((n, c) for n, c in choices if c.linears or c.experts), config.max_layers))
    # A run may also be for the embedding and the head alone, or for an unquantized file.
    plain = any(name in UNQUANTIZED for own in config.formats.values() for name in own.values())
    if not chosen and not (plain or config.tables):
        message = "`include`, `exclude` and `start_layer` leave nothing to quantize."
        if config.init_gguf:
            message += f" Of a GGUF file, only {', '.join(TRAINABLE).upper()} are refined."
        raise GsqflowError(message)
    return chosen


def projected_names(shape: ModelShape) -> dict[int, list[str]]:
    names = {layer: list(shape.linears(layer)) for layer in range(shape.layers)}
    for layer in names:
        if experts := shape.experts_of(layer):
            names[layer].append(experts.module)
    return names


def check_patterns(config: Config, names: Mapping[int, Collection[str]]) -> None:
    """Refuse a pattern that matches nothing, given each layer's modules."""
    patterns = {
        "include": [rule.pattern for rule in config.include],
        "exclude": [pattern for pattern in config.exclude if not NEVER_QUANTIZED.search(pattern)],
    }
    for key, listed in patterns.items():
        for pattern in listed:
            if not _is_matched(pattern, names):
                modules = dict.fromkeys(name for each in names.values() for name in each)
                example = full_name(0, next(iter(modules)))
                raise GsqflowError(
                    f"{key}: `{pattern}` matches nothing that could be quantized. Names read like "
                    f"{example}, and end in {', '.join(modules)}. The embedding and the head "
                    "have keys of their own. Routers, norms and vision towers are never quantized."
                )


def expert_shards(config: Config, shape: ModelShape) -> list[range]:
    """Split a layer's experts as evenly as they go."""
    count, shards = shape.experts.count if shape.experts else 0, config.experts.shards or 1
    edges = [number * count // shards for number in range(shards + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _is_matched(pattern: str, names: Mapping[int, Collection[str]]) -> bool:
    return any(matches(pattern, layer, name) for layer, each in names.items() for name in each)
