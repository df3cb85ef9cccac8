"""What a run in GGUF's types will hold, and whether it can, settled before any job starts."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gsqflow.config.groups import down_of
from gsqflow.config.schema import EMBEDDING, Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, exports_of
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import TYPES, UNQUANTIZED
from gsqflow.gguf.names import TABLE_PARAMETERS
from gsqflow.models.projection import LISTED
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import projected_names
from gsqflow.planning.resolve.gguf_base import with_reshaped
from gsqflow.planning.resolve.gguf_types import Fallbacks, quantized_modules, with_types
from gsqflow.planning.resolve.named_types import multi_token_patterns
from gsqflow.planning.resolve.own_writer import with_converter
from gsqflow.planning.resolve.source_types import with_mxfp4
from gsqflow.planning.resolve.table_choices import quantized_tables, stored_tables


def settle_formats(config: Config, shape: ModelShape, folder: Path) -> tuple[Config, list[str]]:
    """Give each tensor a type that fits it. Return that config, and a notice of each fallback."""
    config = with_converter(config, shape, folder)
    for export in exports_of(config.export):
        if kept := export.unquantized_linears(shape):
            config = config.model_copy(update={"exclude": [*dict.fromkeys(config.exclude + kept)]})
    if not config.uses_gguf_types:
        return config, []
    _check_settings(config, shape)
    config, kept = with_mxfp4(config, shape, folder)
    config, fallbacks = with_types(config, shape)
    notices = _fallback_notices(fallbacks, len(list(quantized_modules(config, shape))))
    if not config.gguf.from_converter:
        return config, notices
    config, reshaped = with_reshaped(config, shape, folder)
    return config, notices + reshaped + kept


def gguf_settings(config: Config, shape: ModelShape) -> dict[str, Any]:
    """Return all that decides a file, besides the tensors that jobs make."""
    if config.gguf.from_converter:  # whose file has the name, and all that isn't quantized
        patterns = multi_token_patterns(config, shape)
        further = {"multi_token": config.multi_token, "patterns": patterns}
        return {"avoid": sorted(config.gguf.avoid)} | further
    plain: dict[str, Any] = {
        f"model.layers.{layer}.{name}.weight": choice
        for layer, entries in config.formats.items()
        for name, choice in entries.items()
    }
    for name, table_choice in stored_tables(config, shape).items():
        plain[TABLE_PARAMETERS[EMBEDDING if shape.tied else name]] = table_choice
    plain = {key: choice for key, choice in plain.items() if choice in UNQUANTIZED}
    return {"avoid": sorted(config.gguf.avoid), "name": Path(config.model).name, "plain": plain}


def check_exports(config: Config, shape: ModelShape) -> None:
    schemes = [each for _, _, each, _ in quantized_modules(config, shape)]
    if config.distill.steps and not schemes:
        raise GsqflowError("distill: this config quantizes no layer that could be distilled.")
    tables = (choice for choice in quantized_tables(config, shape).values() if choice)
    schemes += filter(None, map(config.quant.stored_as, tables))
    if config.init_gguf and config.export != [GGUF.name]:
        raise GsqflowError("With init.gguf, the only `export` is gguf.")
    for export in exports_of(config.export):
        if refusal := export.refusal(schemes, config, shape):
            raise GsqflowError(f"export: {refusal}")


def export_notices(config: Config, shape: ModelShape) -> list[str]:
    linears = [(scheme, widths[0]) for _, _, scheme, widths in quantized_modules(config, shape)]
    exports = exports_of(config.export)
    return [notice for export in exports for notice in export.notices(linears, config)]


def _fallback_notices(fallbacks: Fallbacks, quantized: int) -> list[str]:
    total = quantized + sum(len(w) for (_, taken), w in fallbacks.items() if taken in UNQUANTIZED)
    return [
        f"{wanted.upper()} needs rows of whole {TYPES[wanted].block}s, so {len(widths)} of "
        f"{total} linears, {' or '.join(map(str, dict.fromkeys(widths)))} wide, are stored as "
        f"{taken.upper()} ({TYPES[taken].bits_per_weight if taken in TYPES else 16:.3g} bits)."
        for (wanted, taken), widths in fallbacks.items()
    ]


def _check_settings(config: Config, shape: ModelShape) -> None:
    has_widths = any(rule.bits or rule.group_size for rule in config.include)
    if config.target_bits or config.allocation or has_widths:
        raise GsqflowError(
            "A GGUF type sets bits and groups, so it can't go with target_bits, allocation, or "
            "bits in a pattern. Mix types with `formats` or `layers`."
        )
    for recipe in config.recipes:
        quant = recipe.quant
        own = TYPES.get(MIXES[quant.format].base if quant.format in MIXES else str(quant.format))
        if own and quant.bits != own.bits:
            raise GsqflowError(
                f"quant.format {quant.format} sets the bits. Leave out `bits: {quant.bits}`."
            )
        if quant.scales == "positive":
            raise GsqflowError("GGUF's types have signed scales. Leave out quant.scales.")
        if config.init_gguf and recipe.phases == "staged":
            raise GsqflowError("init.gguf trains each block at once. Leave out staged phases.")
    if config.chooses_types and {*config.tables.values()} - {*TYPES, *UNQUANTIZED}:
        raise GsqflowError("With target_size, give `embedding` and `head` GGUF types, not bits.")
    if shape.text_family in LISTED:  # `preflight` knows the linears of any other
        check_formats(config, projected_names(shape))


def check_formats(config: Config, names: Mapping[int, Collection[str]]) -> None:
    """Refuse an entry that names nothing, given each layer's modules."""
    for layer, entries in config.formats.items():
        known = {*names.get(layer, ())}
        known |= {down_of(name) for name in known if name.endswith("experts")}
        if unknown := sorted(entries.keys() - known):
            raise GsqflowError(
                f"formats or allocation: the model has no layer {layer} with a linear {unknown[0]}."
            )
