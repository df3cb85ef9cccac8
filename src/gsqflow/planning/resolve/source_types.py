"""Routed experts that the source has in MXFP4, which a GGUF file can keep without any loss."""

import math
from pathlib import Path

from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, HF
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import MXFP4, MXFP4_BITS, TYPES, allowed_types, fitting_type
from gsqflow.models.shape import ModelShape, read_model_config, text_values
from gsqflow.planning.resolve.gguf_types import Formats, with_formats


def has_mxfp4(config: Config, folder: Path) -> bool:
    """Whether the base file has its experts in that type. Training and merging make them dense."""
    quantization = text_values(read_model_config(folder)).get("quantization_config") or {}
    is_dense = config.train or config.adapter == "merge"
    return quantization.get("quant_method") == MXFP4 and GGUF.name in config.export and not is_dense


def with_mxfp4(config: Config, shape: ModelShape, folder: Path) -> tuple[Config, list[str]]:
    """Keep the experts where they would get no smaller type, and say so.

    Where a size may give them one, `allocate` weighs that against keeping them.
    """
    module = shape.experts.module if shape.experts and has_mxfp4(config, folder) else None
    for layer, types in config.formats.items():
        if wrong := [name for name in types if types[name] == MXFP4 and name != module]:
            raise GsqflowError(
                f"formats or allocation: layer {layer}'s {wrong[0]} isn't in MXFP4, and gsqflow "
                "can only keep that type."
            )
    # A type that an hf export shares has to be trained for its sake.
    if not module or not config.gguf.keep_mxfp4 or HF.name in config.export:
        return config, []
    width = math.gcd(*(inputs for _, inputs in shape.expert_linears.values()))
    table: Formats = {
        layer: {module: MXFP4}
        for layer in range(shape.layers)
        if module not in config.formats.get(layer, {}) and _stays(config, layer, width)
    }
    notice = (
        f"The experts of {len(table)} layers stay in the source's MXFP4, which loses nothing in "
        f"{MXFP4_BITS} bits."
    )
    return with_formats(config, table, config.formats), [notice] if table else []


def _stays(config: Config, layer: int, width: int) -> bool:
    name = config.recipe(layer).quant.format
    if name in MIXES:  # llama-quantize keeps them in every mix
        return True
    if not name and not config.chooses_types:
        return False
    names = [fitting_type(name, width)] if name else allowed_types(width, config.gguf.types)
    return all(TYPES[each].bits_per_weight >= MXFP4_BITS for each in names if each in TYPES)
