"""What `target_size` or `fit` asks for in bytes, and whether that can be met."""

import math
from fractions import Fraction
from pathlib import Path

from pydantic import ByteSize

from gsqflow import display
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Config
from gsqflow.config.values import BPW
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, MLX, exports_of
from gsqflow.formats.table import TRAINABLE
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.engine_memory import engine_memory, mlx_memory
from gsqflow.planning.resolve.size_range import Parts, SizeRange, file_bytes

MEMORY_OF = {GGUF: engine_memory, MLX: mlx_memory}  # what each export's `server` allocates


def check_target(config: Config) -> None:
    if not config.is_sized:
        return
    key = "fit" if config.fit else "target_size"
    clashes = {
        "target_size, since it sets the size": config.fit and config.target_size,
        "an export other than gguf or mlx, whose engines it knows": config.fit
        and not any(export.server for export in exports_of(config.export)),
        "target_bits": config.target_bits,
        "init.gguf, which keeps the file's size": config.init_gguf,
        "quant.format, since it chooses the types": config.quant.format,
    }
    if found := [name for name, clash in clashes.items() if clash]:
        raise GsqflowError(f"{key} can't go with {found[0]}.")
    if not config.sole_export:
        raise GsqflowError(f"{key} is the size of one export: have just one of gguf, hf and mlx.")
    untyped = (recipe.quant for recipe in config.recipes if not recipe.quant.format)
    if config.chooses_types and any(quant.bits != Quant().bits for quant in untyped):
        raise GsqflowError(
            f"{key} chooses GGUF types, so leave out quant.bits. To fix a layer, give it a "
            "quant.format."
        )
    typed = config.uses_gguf_types or config.head in TRAINABLE
    if not config.chooses_types and typed:
        name = config.sole_export
        raise GsqflowError(f"With {key} and `export: {name}`, give bits in place of GGUF types.")


def size_in_bytes(config: Config, shape: ModelShape, weights: int, folder: Path) -> int:
    """Return the most that an export of so many `weights` may take, however the config puts it."""
    if fit := config.fit:
        memory_of = MEMORY_OF[exports_of(config.export)[0]]
        return fit.memory - memory_of(shape, folder, fit.context).total
    if isinstance(config.target_size, str):
        return max(1, int(Fraction(config.target_size.removesuffix(BPW)) * weights / 8))
    assert config.target_bytes
    return config.target_bytes


def with_size(config: Config, size: int) -> Config:
    """Put bytes into `target_size`, which is all that the rest of a run reads."""
    if size == config.target_bytes:
        return config
    changes = {"target_size": ByteSize(max(1, size)), "output": str(config.output_folder)}
    return config.model_copy(update=changes)


def check_reachable(config: Config, size: int, sizes: SizeRange) -> None:
    least = sizes.least_bytes
    if size >= least:
        return
    reason = f"{_least(sizes)}."
    if not (fit := config.fit):
        raise GsqflowError(
            f"target_size is {display.size(size)}, but with this config the export takes at "
            f"least {reason}"
        )
    engine = fit.memory - size
    raise GsqflowError(
        f"fit.memory is {display.size(fit.memory)}, but this needs {engine + least:,} bytes. For "
        f"{fit.context:,} tokens, {_engine(config)}'s cache and buffers take "
        f"{display.size(engine)}. The file takes at least {reason}"
    )


def size_lines(config: Config, sizes: SizeRange) -> list[str]:
    """Say what the size comes to, and between which others it may lie."""
    assert config.target_bytes
    lines = [f"Size: at most {_in_full(config.target_bytes, sizes)}"]
    if fit := config.fit:
        lines[0] += (
            f", since of {display.size(fit.memory)}, {_engine(config)}'s cache and buffers take "
            f"{display.size(fit.memory - config.target_bytes)} for {fit.context:,} tokens"
        )
    lines.append(f"  The least is {_least(sizes)}")
    greatest = f"{_in_full(sizes.greatest_bytes, sizes)}: {_described(sizes.greatest)}"
    lines.append(f"  The greatest is {greatest}")
    if not sizes.is_listed:
        lines.append("  These two go by config.json alone, since the weight files can't be read")
    return lines


def size_notices(config: Config, shape: ModelShape, sizes: SizeRange) -> list[str]:
    assert config.target_bytes
    notices = []
    if config.target_bytes > sizes.greatest_bytes:
        notices.append(
            f"{'fit leaves' if config.fit else 'target_size allows'} "
            f"{display.size(config.target_bytes)}, which is more than the greatest export needs. "
            f"The run makes that one, of up to {display.size(file_bytes(sizes.greatest))}."
        )
    if sizes.fallbacks:
        notices.append(
            "None of gguf.types fits the rows of some matrices, so those are stored as "
            f"{' or '.join(map(str.upper, sizes.fallbacks))}. To choose for them, list a type "
            "with blocks of 32."
        )
    if config.fit and shape.positions and config.fit.context > shape.positions:
        notices.append(
            f"fit.context is {config.fit.context:,}, but one conversation can use no "
            f"more than the model's {shape.positions:,} tokens."
        )
    return notices


def _engine(config: Config) -> str:
    return exports_of(config.export)[0].server


def _least(sizes: SizeRange) -> str:
    padding = f", by padding {sizes.least_padding}" if sizes.least_padding else ""
    return f"{_in_full(sizes.least_bytes, sizes)}{padding}: {_described(sizes.least)}"


def _in_full(size: int, sizes: SizeRange) -> str:
    bits = math.ceil(800 * size / sizes.weights) / 100  # up, so that it is a size which holds this
    return f"{display.size(size)} ({size:,} bytes, {bits:g}{BPW})"


def _described(parts: Parts) -> str:
    return ", ".join(f"{display.size(size)} of {label}" for label, size in parts.items())
