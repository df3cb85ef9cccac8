"""Each tensor's GGUF type, from a mix or as a fallback."""

from collections.abc import Iterator
from functools import reduce

from gsqflow.config.groups import down_of
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Config, merged_by_layer
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import HF
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import TRAINABLE, TYPES, UNQUANTIZED, fitting_type
from gsqflow.models.projection import LISTED
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers, projected_names
from gsqflow.planning.resolve.named_types import check_named_types

Formats = dict[int, dict[str, str | None]]
Fallbacks = dict[tuple[str, str], list[int]]  # the rows' widths, by the type wanted and taken
NARROW_VALUES = 4  # heads that share their values, from which on a mix gives these more bits


def with_types(config: Config, shape: ModelShape) -> tuple[Config, Fallbacks]:
    """Put what doesn't follow from a layer's own type into `formats`."""
    check_named_types(config, shape)
    config = _spelled_out(config, shape)
    fallbacks: Fallbacks = {}
    table: Formats = {}
    for layer, name, scheme, widths in quantized_modules(config, shape):
        wanted = scheme.format
        if wanted and (taken := reduce(fitting_type, widths, wanted)) != wanted:
            table.setdefault(layer, {})[name] = taken
            width = next(each for each in widths if each % TYPES[wanted].block)
            fallbacks.setdefault((wanted, taken), []).append(width)
    _check_down_types(config, shape)
    return with_formats(config, config.formats, table), fallbacks


def _check_down_types(config: Config, shape: ModelShape) -> None:
    """Refuse a type for the experts' down projections that they can't have beside the others."""
    if not (experts := shape.experts):
        return
    down = down_of(experts.module)
    for layer, types in config.formats.items():
        if down not in types:
            continue
        name, scheme = types[down], Schemes.of_layer(config, layer).of(experts.module)
        if name not in TRAINABLE or not (scheme and scheme.format):
            problem = f"it and {experts.module} must both have quantized GGUF types"
        elif experts.width % TYPES[name].block:
            problem = f"{name.upper()} doesn't fit rows that are {experts.width} wide"
        elif HF.name in config.export:
            problem = "an hf export needs one type for all of an expert's projections"
        else:
            continue
        raise GsqflowError(f"formats or allocation: layer {layer}'s {down}: {problem}.")


def quantized_modules(
    config: Config, shape: ModelShape
) -> Iterator[tuple[int, str, Quant, list[int]]]:
    """Yield each one's layer, name and scheme, and the widths of its matrices' rows."""
    for layer, choice in choose_layers(config, shape).items():
        for name, scheme in choice.linears.items():
            yield layer, name, scheme, [shape.linears(layer)[name][1]]
        if choice.experts and (experts := shape.experts):
            widths = [experts.latent or shape.width, experts.width]
            yield layer, experts.module, choice.experts, widths


def with_formats(config: Config, first: Formats, winning: Formats) -> Config:
    return config.model_copy(update={"formats": merged_by_layer(first, winning)})


def _spelled_out(config: Config, shape: ModelShape) -> Config:
    """Turn mixes and unquantized types, which no job knows, into the types of single tensors."""
    table: Formats = {}
    for layer, names in projected_names(shape).items():
        name, linears = config.recipe(layer).quant.format, shape.linears(layer)
        if name in UNQUANTIZED:
            table[layer] = dict.fromkeys(names, name)
        elif mix := MIXES.get(str(name)):
            queries, keys = (linears.get(f"self_attn.{n}_proj", (1, 1))[0] for n in "qk")
            narrow = queries >= NARROW_VALUES * keys
            types = {each: mix.type_of(each, layer, shape.layers, narrow) for each in linears}
            table[layer] = {each: own for each, own in types.items() if own != mix.base}

    # The default output is named after the mix, which is about to be replaced.
    is_replaced = config.quant.format in (*MIXES, *UNQUANTIZED)
    output = {"output": str(config.output_folder)} if is_replaced else {}
    config = config.model_copy(update=output, deep=True)
    is_plain = all(recipe.quant.format in UNQUANTIZED for recipe in config.recipes)
    # The table goes by guessed names in these families, and so may miss some of the linears.
    if is_plain and shape.text_family not in LISTED and not (config.formats or config.tensor_types):
        config.exclude = list(dict.fromkeys([*config.exclude, "layers"]))
    for quant in (recipe.quant for recipe in config.recipes):
        if quant.format in UNQUANTIZED:
            quant.format = None
        elif quant.format in MIXES:
            quant.format = MIXES[quant.format].base
    return with_formats(config, {n: own for n, own in table.items() if own}, config.formats)
