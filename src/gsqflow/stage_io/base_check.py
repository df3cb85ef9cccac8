"""Whether a converter's file can hold all that a config will change."""

from gsqflow.config.schema import Config
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.gguf.places import Module, Places
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers
from gsqflow.planning.resolve.table_choices import quantized_tables


def check_base(places: Places, config: Config, shape: ModelShape) -> None:
    layers, tables = choose_layers(config, shape), quantized_tables(config, shape)

    def type_of(module: Module, width: int) -> str | None:
        """Return a module's type, or the largest if `target_size` has yet to choose it."""
        layer, name = module
        if layer is None:
            scheme = (
                config.quant.stored_as(tables[name] or TRAINABLE[-1]) if name in tables else None
            )
        else:
            scheme = Schemes.of_layer(config, layer).of(name) if layer in layers else None
        return scheme.gguf_type(width, config.gguf.avoid) if scheme else None

    for weight in places.missing:
        layer, name = weight.layer, weight.module
        if weight.is_norm:
            assert layer is not None
            is_trained = config.recipe(layer).gumbel.train_norms or config.distill.steps
            if layer in layers and is_trained:
                raise GsqflowError(
                    f"The base file has no tensor that is clearly {weight}, so trained gains would "
                    "have no place. Set `gumbel: {train_norms: false}` and `distill: false`."
                )
        elif type_of((layer, name), weight.shape[1]):
            remedy = f"`{name}: bf16`" if layer is None else f"`exclude: {name}`"
            raise GsqflowError(
                f"The base file has no rows that are clearly those of {weight}: the converter "
                f"changes this matrix, or another equals it. Leave it unquantized with {remedy}."
            )

    for modules, tensors in places.joined():
        layer, names = modules[0][0], " and ".join(name for _, name in modules)
        for tensor in tensors:
            first, *others = (type_of(module, tensor.shape[-1]) for module in modules)
            if any(other != first for other in others):
                raise GsqflowError(
                    f"llama.cpp keeps layer {layer}'s {names} in one tensor, so they must be "
                    "stored alike. Give them one type in `formats`, or exclude them all."
                )
            if first and tensor.run % TYPES[first].block:
                raise GsqflowError(
                    f"llama.cpp reorders the inputs of layer {layer}'s {names} in runs of "
                    f"{tensor.run}, which {first.upper()}'s blocks of {TYPES[first].block} don't "
                    "fit. Give it another type in `formats`, or leave it out with `exclude`."
                )
