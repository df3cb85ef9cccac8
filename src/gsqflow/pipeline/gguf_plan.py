"""What a run in GGUF's types will hold, and whether it can, settled before any job starts."""

from collections import defaultdict
from pathlib import Path

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TYPE_NAMES, TYPES
from gsqflow.models.gguf.header import read_header
from gsqflow.models.gguf.names import FAMILIES, ROPE_TYPES, weight_name
from gsqflow.models.shape import ModelShape, read_model_config
from gsqflow.pipeline.choice import choose_layers

Formats = dict[int, dict[str, str | None]]


def settle_formats(config: Config, shape: ModelShape, folder: Path) -> Config:
    """Fill in `formats` with the types of the file to refine, or with the fallbacks."""
    if config.uses_gguf_types or "gguf" in config.export:
        _check_model(shape, folder)
    if not config.uses_gguf_types:
        return config
    _check_settings(config, shape)
    found = _in_file(config, shape) if config.init_gguf else _fallbacks(config, shape)
    layers = sorted({*found, *config.formats})
    table = {layer: config.formats.get(layer, {}) | found.get(layer, {}) for layer in layers}
    return config.model_copy(update={"formats": table})


def check_exports(config: Config, shape: ModelShape) -> None:
    schemes = [each for _, each, _ in _linears(config, shape)]
    if config.init_gguf and config.export != ["gguf"]:
        raise GsqflowError("With init.gguf, the only `export` is gguf.")
    lacking = [each.format for each in schemes if each.format and not TYPES[each.format].in_hf]
    if "hf" in config.export and lacking:
        raise GsqflowError(
            f"export: hf has no {lacking[0].upper()}. Export gguf, and dense if you like."
        )
    inexact = any(not each.format and each.scale_type == "model" for each in schemes)
    if "gguf" in config.export and shape.bytes_per_weight > 2 and inexact:
        raise GsqflowError(
            "export: gguf holds float16 scales, and would round those of this float32 model. "
            "Set `quant: {scale_type: float16}`."
        )


def gguf_notices(config: Config, shape: ModelShape) -> list[str]:
    if "gguf" not in config.export or config.init_gguf:
        return []
    linears = _linears(config, shape)
    notices = _fallback_notices(config, linears)
    if any(each.gguf_type(width, config.gguf.avoid) == "q2_0" for _, each, width in linears):
        notices.append(
            "model.gguf holds Q2_0, which only a recent llama.cpp reads. `gguf: {avoid: q2_0}` "
            "writes the same weights in a larger type."
        )
    if any(each.bits == 3 and each.gguf_type(width, ()) == "q4_0" for _, each, width in linears):
        notices.append(
            "In model.gguf, these 3-bit codes take 4.5 bits. `quant: {format: q3_k}` takes 3.44."
        )
    return notices


def _fallback_notices(config: Config, linears: list[tuple[int, Quant, int]]) -> list[str]:
    widths: dict[tuple[str, str], list[int]] = defaultdict(list)
    for layer, scheme, width in linears:
        wanted = config.recipe(layer).quant.format
        if wanted and scheme.format and scheme.format == _fallback(wanted, width):
            widths[wanted, scheme.format].append(width)
    return [
        f"{wanted.upper()} needs rows of whole {TYPES[wanted].block}s, so {len(own)} of "
        f"{len(linears)} linears, {' or '.join(map(str, dict.fromkeys(own)))} wide, are trained "
        f"and stored as {taken.upper()} ({8 * TYPES[taken].size / TYPES[taken].block:.3g} bits)."
        for (wanted, taken), own in widths.items()
    ]


def _fallback(name: str, width: int) -> str | None:
    """Return the type that takes the place of one whose blocks don't divide a row."""
    return TYPES[name].fallback if width % TYPES[name].block else None


def _linears(config: Config, shape: ModelShape) -> list[tuple[int, Quant, int]]:
    return [
        (layer, scheme, shape.linears(layer)[name][1])
        for layer, choice in choose_layers(config, shape).items()
        for name, scheme in choice.linears.items()
    ]


def _check_model(shape: ModelShape, folder: Path) -> None:
    if shape.family not in FAMILIES:
        raise GsqflowError(
            f"GGUF is written for {' and '.join(FAMILIES)} models, and this one is {shape.family}."
        )
    values = read_model_config(folder)
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_TYPES or rope.keys() & {"attention_factor", "mscale", "beta_fast"}:
        raise GsqflowError(f"GGUF isn't written for this model's {kind} rotary embedding.")
    if values.get("use_sliding_window") or values.get("hidden_act", "silu") != "silu":
        raise GsqflowError(
            f"llama.cpp runs {shape.family} models with full attention and SiLU, unlike this one."
        )
    if shape.family == "qwen3" and values.get("attention_bias"):
        raise GsqflowError("llama.cpp runs qwen3 models without biases, unlike this one.")


def _check_settings(config: Config, shape: ModelShape) -> None:
    if (
        config.target_bits
        or config.allocation
        or any(r.bits or r.group_size for r in config.include)
    ):
        raise GsqflowError(
            "A GGUF type sets bits and groups, so it can't go with target_bits, allocation, or "
            "bits in a pattern. Mix types with `formats` or `layers`."
        )
    for recipe in config.recipes:
        quant = recipe.quant
        if quant.format and quant.bits != TYPES[quant.format].bits:
            raise GsqflowError(
                f"quant.format {quant.format} sets the bits. Leave out `bits: {quant.bits}`."
            )
        if quant.scales == "positive":
            raise GsqflowError("GGUF's types have signed scales. Leave out quant.scales.")
        if config.init_gguf and (quant.format or config.formats or recipe.phases == "staged"):
            raise GsqflowError(
                "init.gguf keeps the file's types and trains each block at once. Leave out "
                "quant.format, formats and staged phases."
            )
    if config.init_gguf and config.distill.steps:
        raise GsqflowError("A file that is refined can't be distilled. Leave out `distill`.")
    for layer, entries in config.formats.items():
        known = shape.linears(layer) if layer < shape.layers else {}
        if unknown := sorted(entries.keys() - known.keys()):
            raise GsqflowError(
                f"formats: the model has no layer {layer} with a linear {unknown[0]}."
            )


def _fallbacks(config: Config, shape: ModelShape) -> Formats:
    table: Formats = {}
    for layer, choice in choose_layers(config, shape).items():
        for name, scheme in choice.linears.items():
            width = shape.linears(layer)[name][1]
            if scheme.format and (fallback := _fallback(scheme.format, width)):
                table.setdefault(layer, {})[name] = fallback
    return table


def _in_file(config: Config, shape: ModelShape) -> Formats:
    path = Path(config.init_gguf or "")
    if path.resolve().is_relative_to(config.output_folder.resolve()):
        raise GsqflowError(
            f"init.gguf: {path} lies in the output folder, where a run may replace it."
        )
    header = read_header(path)
    if header.values.get("split.count", 1) > 1:
        raise GsqflowError(
            f"init.gguf: {path} is one of several parts. Merge them with llama-gguf-split."
        )
    refined = config.defaults.refined_types
    table: Formats = {layer: {} for layer in range(shape.layers)}
    for layer, entries in table.items():
        for name, sizes in shape.linears(layer).items():
            place = header.tensors.get(weight_name(layer, name))
            if place is None or place.shape != list(sizes):
                raise GsqflowError(
                    f"init.gguf: {path} is of another model: it has no {weight_name(layer, name)} "
                    f"of {sizes[0]} x {sizes[1]}."
                )
            kind = TYPE_NAMES.get(place.type_number)
            entries[name] = kind if kind in refined else None
    if not any(any(entries.values()) for entries in table.values()):
        names = ", ".join(refined).upper()
        raise GsqflowError(f"init.gguf: {path} has no linear of a type that is refined: {names}.")
    return table
