"""Whether GGUF's float16 can hold the scales that a run will train in the model's own type."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Config
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.formats.widths import stored_bits
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers

LEAST_SCALE = 2.0**-18  # which float16 rounds by under one percent


def check_scales(model: BlockModel, config: Config, shape: ModelShape) -> None:
    for layer in choose_layers(config, shape):
        for name, scheme, weight in _with_unrounded_scales(model, Schemes.of_layer(config, layer)):
            largest = float(weight.abs().max())
            is_small = 0 < largest < LEAST_SCALE * 2 ** (stored_bits(scheme.bits) - 1)
            if is_small or torch.finfo(torch.float16).max < largest < torch.inf:
                remedy = "Set `quant: {scale_type: float16}`, or leave" if is_small else "Leave"
                raise GsqflowError(
                    f"The largest weight of layer {layer}'s {name} is {largest:.2g}, so GGUF's "
                    f"float16 can't hold its scales. {remedy} it out with `exclude`."
                )


def _with_unrounded_scales(
    model: BlockModel, schemes: Schemes
) -> Iterator[tuple[str, Quant, Tensor]]:
    layer = schemes.layer
    for name, scheme in schemes.chosen(find_linears(model.blocks[layer])).items():
        if not scheme.format and scheme.scale_type == "model":
            yield name, scheme, model.checkpoint.read(model.source_key(layer, f"{name}.weight"))
    experts = model.experts(layer)
    routed = schemes.of(experts.local_name) if experts else None
    if experts and routed and not routed.format and routed.scale_type == "model":
        for numbers in experts.slices:
            for name, weight in experts.read_linears(numbers).items():
                yield name, routed, weight
