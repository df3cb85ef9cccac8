"""Whether `target_size` can be met, as far as config.json tells."""

from fractions import Fraction
from pathlib import Path

from pydantic import ByteSize

from gsqflow import display
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Config
from gsqflow.config.values import BPW
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import exports_of
from gsqflow.formats.table import TRAINABLE, TYPES, types_for
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.budget import fixed_bits
from gsqflow.planning.resolve.engine_memory import engine_memory
from gsqflow.planning.resolve.gguf_types import quantized_modules
from gsqflow.planning.resolve.table_choices import quantized_tables


def check_target(config: Config) -> None:
    if not config.is_sized:
        return
    key = "fit" if config.fit else "target_size"
    clashes = {
        "target_size, since it sets the size": config.fit and config.target_size,
        "an export other than gguf, since it is for llama.cpp": config.fit
        and not config.chooses_types,
        "target_bits": config.target_bits,
        "init.gguf, which keeps the file's size": config.init_gguf,
        "quant.format, since it chooses the types": config.quant.format,
    }
    if found := [name for name, clash in clashes.items() if clash]:
        raise GsqflowError(f"{key} can't go with {found[0]}.")
    if sum(export.is_quantized for export in exports_of(config.export)) != 1:
        raise GsqflowError(f"{key} is the size of one export: have either gguf or hf in it.")
    untyped = (recipe.quant for recipe in config.recipes if not recipe.quant.format)
    if config.chooses_types and any(quant.bits != Quant().bits for quant in untyped):
        raise GsqflowError(
            f"{key} chooses GGUF types, so leave out quant.bits. To fix a layer, give it a "
            "quant.format."
        )
    typed = config.uses_gguf_types or config.head in TRAINABLE
    if not config.chooses_types and typed:
        raise GsqflowError("With target_size and `export: hf`, give bits in place of GGUF types.")


def size_in_bytes(config: Config, shape: ModelShape, folder: Path) -> int | None:
    """Return the most that the export may take, however the config puts that."""
    if fit := config.fit:
        engine = engine_memory(shape, folder, fit.context)
        if engine.total >= fit.memory:
            raise GsqflowError(
                f"fit.memory is {display.size(fit.memory)}, but for {fit.context:,} tokens "
                f"llama-server needs {display.size(engine.total)} besides the weights."
            )
        return fit.memory - engine.total
    if isinstance(config.target_size, str):
        return max(1, int(Fraction(config.target_size.removesuffix(BPW)) * shape.weights / 8))
    return config.target_bytes


def with_size(config: Config, size: int | None) -> Config:
    """Put bytes into `target_size`, which is all that the rest of a run reads."""
    if size == config.target_bytes:
        return config
    changes = {"target_size": ByteSize(size or 0), "output": str(config.output_folder)}
    return config.model_copy(update=changes)


def check_reachable(config: Config, shape: ModelShape) -> None:
    """This leaves out the header and the norms, which the job `allocate` counts too."""
    if not config.target_bytes:
        return
    rest, least = shape.weights, 0.0
    for layer, name, scheme, widths in quantized_modules(config, shape):
        if shape.experts and name == shape.experts.module:
            weights = shape.experts.count * shape.expert_weights
        else:
            weights = shape.linears(layer)[name][0] * widths[0]
        if config.chooses_types:
            fixed = config.recipe(layer).quant.format or name in config.formats.get(layer, {})
        else:
            fixed = bool(fixed_bits(config, layer, [name]))
        least += weights * _least_bytes(config, scheme if fixed else None, widths[0], shape)
        rest -= weights
    for choice in quantized_tables(config, shape).values():
        own, weights = choice and config.quant.stored_as(choice), shape.vocabulary * shape.width
        least += weights * _least_bytes(config, own or None, shape.width, shape)
        rest -= weights
    least += rest * (2 if config.chooses_types else shape.bytes_per_weight)
    if config.target_bytes < least:
        raise GsqflowError(too_small(config.target_bytes, int(least), "weights alone take"))


def too_small(target: int, least: int, what: str) -> str:
    return (
        f"target_size is {display.size(target)}, but with this config the {what} at least "
        f"{display.size(least)} ({least:,} bytes)."
    )


def _least_bytes(config: Config, fixed: Quant | None, width: int, shape: ModelShape) -> float:
    """Return those of one weight."""
    if config.chooses_types:
        name = fixed.gguf_type(width, config.gguf.avoid) if fixed else types_for(width)[0]
        return TYPES[name].bits_per_weight / 8
    scheme = fixed or config.quant.stored_as(config.probe.bits[0])
    assert scheme
    return scheme.packed_bytes(1, width, shape.bytes_per_weight) / width
