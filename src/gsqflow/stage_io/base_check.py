"""Whether a converter's file can hold all that a config will change."""

from collections import defaultdict

from gsqflow.config.schema import Config
from gsqflow.config.schemes import Schemes
from gsqflow.config.tensor_types import first_entry, tensor_names, widest_entry
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.gguf.places import Module, Places
from gsqflow.log import logger
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers
from gsqflow.planning.resolve.named_types import multi_token_names, require_matches
from gsqflow.planning.resolve.table_choices import quantized_tables


def check_base(places: Places, config: Config, shape: ModelShape) -> None:
    layers, tables = choose_layers(config, shape), quantized_tables(config, shape)
    if config.tensor_types:
        _check_named_types(places, config, shape)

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


def _check_named_types(places: Places, config: Config, shape: ModelShape) -> None:
    """Hold the patterns to the file's own names, which planning has only looked up."""
    names: dict[Module, dict[str, None]] = defaultdict(dict)
    for name, tensor in places.tensors.items():
        for weight in (places.weights[piece.weight] for piece in tensor.pieces):
            if not weight.is_norm:
                names[weight.layer, weight.module][name] = None
    every_name = [name for tensors in names.values() for name in tensors]
    for weight in places.missing:
        if weight.layer is not None:
            every_name += tensor_names(weight.layer, weight.module, bool(shape.experts))
    quantizing = [entry for entry in config.named_entries if entry.type in TYPES]
    require_matches(quantizing, every_name, multi_token_names(shape))

    widened = {}
    for (layer, module), tensors in names.items():
        if layer is None:
            continue
        named = config.named_types(layer)
        planned = named and named.entry_of(layer, module)
        entries = named.entries if named else []
        asked = widest_entry(config.named_entries, tensors)
        if asked and not planned and module in config.formats.get(layer, {}):
            continue
        if (planned and planned.type) != (asked and asked.type):
            raise GsqflowError(
                f"formats or allocation: gsqflow can't tell ahead that layer {layer}'s {module} "
                f"becomes {' and '.join(tensors)}. Give its type by layer and linear, as in "
                f"`formats: {{{layer}: {{{module}: q4_k}}}}`, and in no pattern."
            )
        types = {entry.type if (entry := first_entry(entries, n)) else "" for n in tensors}
        if len(types) > 1:
            widened[module] = ", ".join(name.split(".")[2] for name in tensors)
    for module, listed in widened.items():
        logger.warning(
            "gsqflow gives %s one type, since they are the model's %s. Where the patterns give "
            "them several, or name only some, all take the largest that is named.",
            *(listed, module),
        )
