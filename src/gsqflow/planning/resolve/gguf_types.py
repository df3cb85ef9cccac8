"""Each tensor's GGUF type, from a mix, from the file to refine, or as a fallback."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import EMBEDDING, HEAD, Config, merged_by_layer
from gsqflow.errors import GsqflowError
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import TYPE_NAMES, TYPES, UNQUANTIZED, fitting_type
from gsqflow.gguf.header import read_header
from gsqflow.gguf.names import TABLE_NAMES, weight_name
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers, projected_names
from gsqflow.planning.resolve.table_choices import open_tables

Formats = dict[int, dict[str, str | None]]
NARROW_VALUES = 4  # heads that share their values, from which on a mix gives these more bits


class Fallback(NamedTuple):
    wanted: str
    taken: str
    width: int  # of the rows that the wanted type doesn't fit


def with_types(config: Config, shape: ModelShape) -> tuple[Config, list[Fallback]]:
    """Put what doesn't follow from a layer's own type into `formats`, `embedding` and `head`."""
    if config.init_gguf:
        return _as_in_file(config, shape), []
    config = _spelled_out(config, shape)
    fallbacks: list[Fallback] = []
    table: Formats = {}
    for layer, name, scheme, widths in quantized_modules(config, shape):
        wanted = scheme.format
        if wanted and (taken := reduce(fitting_type, widths, wanted)) != wanted:
            table.setdefault(layer, {})[name] = taken
            width = next(each for each in widths if each % TYPES[wanted].block)
            fallbacks.append(Fallback(wanted, taken, width))
    return with_formats(config, config.formats, table), fallbacks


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

    whole = config.quant.format
    usual = dict.fromkeys((EMBEDDING, HEAD), whole) if whole in UNQUANTIZED else {}
    if mix := MIXES.get(str(whole)):
        usual = {EMBEDDING: mix.embedding or mix.base, HEAD: mix.head}
    tables = {name: usual[name] for name in open_tables(config, shape) if usual}
    # The default output is named after the mix, which is about to be replaced.
    output = {"output": str(config.output_folder)} if usual else {}
    config = config.model_copy(update=tables | output, deep=True)
    for quant in (recipe.quant for recipe in config.recipes):
        if quant.format in UNQUANTIZED:
            quant.format = None
        elif quant.format in MIXES:
            quant.format = MIXES[quant.format].base
    return with_formats(config, {n: own for n, own in table.items() if own}, config.formats)


def _as_in_file(config: Config, shape: ModelShape) -> Config:
    path = _outside_output(Path(config.init_gguf or ""), config)
    header, refined = read_header(path), config.defaults.refined_types

    def refined_type(name: str, sizes: tuple[int, int]) -> str | None:
        place = header.tensors.get(name)
        if place is None or place.shape != list(sizes):
            raise GsqflowError(
                f"init.gguf: {path} is of another model: it has no {name} "
                f"of {sizes[0]} x {sizes[1]}."
            )
        kind = TYPE_NAMES.get(place.type_number)
        return kind if kind in refined else None

    table: Formats = {
        layer: {n: refined_type(weight_name(layer, n), s) for n, s in shape.linears(layer).items()}
        for layer in range(shape.layers)
    }
    if not any(any(entries.values()) for entries in table.values()):
        names = ", ".join(refined).upper()
        raise GsqflowError(f"init.gguf: {path} has no linear of a type that is refined: {names}.")
    # A tied model's file may hold a head all the same, and then keeps both tables as they are.
    if config.defaults.refines_whole_file and shape.tied != (TABLE_NAMES[HEAD] in header.tensors):
        sizes = shape.vocabulary, shape.width
        tables = {
            name: refined_type(TABLE_NAMES[EMBEDDING if shape.tied else name], sizes)
            for name in open_tables(config, shape)
        }
        config = config.model_copy(update=tables)
    return with_formats(config, {}, table)


def _outside_output(path: Path, config: Config) -> Path:
    if path.resolve().is_relative_to(config.output_folder.resolve()):
        raise GsqflowError(
            f"init.gguf: {path} lies in the output folder, where a run may replace it."
        )
    return path
