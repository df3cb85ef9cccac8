"""Checks of a plan, which was made from config.json, against the model's real modules."""

from gsqflow.config.groups import phases_of
from gsqflow.config.schema import Config
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.models.block import find_linears, find_norms, router_names
from gsqflow.models.block_model import BlockModel
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.budget import check_allocation
from gsqflow.planning.resolve.checks import check_group_sizes
from gsqflow.planning.resolve.choice import check_patterns, choose_layers
from gsqflow.planning.resolve.gguf_plan import check_formats


def check_structure(model: BlockModel, config: Config, shape: ModelShape) -> None:
    """Refuse what can't be quantized or exported. Reads no weights."""
    layers = range(len(model.blocks))
    for layer in layers:
        _check_experts(model, layer, shape)
    others = {layer: _other_matrices(model, layer) for layer in layers}
    names = {layer: [*find_linears(model.blocks[layer]), *others[layer]] for layer in layers}
    for layer in layers:
        if experts := shape.experts_of(layer):
            names[layer].append(experts.module)
    check_patterns(config, names)
    check_allocation(config, names)
    # Planning itself lists types under the names that it has guessed.
    check_formats(config, {n: [*names[n], *shape.linears(n)] for n in layers})
    if config.tables or config.target_size:
        _check_tables(model, shape)

    choices = choose_layers(config, shape)
    last = max(choices, default=-1) if config.max_layers else layers[-1]
    for layer in range(config.start_layer, last + 1):
        own = Schemes.of_layer(config, layer)
        for name in others[layer]:
            if own.of(name):
                raise GsqflowError(
                    f"{model.config.model_type} models can't be quantized whole: layer {layer}'s "
                    f"{name} is a matrix outside a plain linear. Leave it out with `exclude`."
                )
        linears = find_linears(model.blocks[layer])
        schemes = own.chosen(linears)
        if bool(schemes) != bool(layer in choices and choices[layer].linears):
            raise GsqflowError(
                f"From config.json alone, the plan misjudged whether `include` and `exclude` leave "
                f"layer {layer} a linear to quantize. To skip a layer, exclude `layers.{layer}`; "
                "to choose linears, name them in `include`."
            )
        staged = schemes and config.recipe(layer).phases == "staged"
        if staged and phases_of(schemes) != phases_of(choices[layer].linears):
            raise GsqflowError(
                f"Layer {layer}'s linears, {', '.join(schemes)}, don't fall into the phases that "
                "were planned from config.json. Set `phases: joint`."
            )
        check_group_sizes(
            layer, {name: (linears[name].in_features, q) for name, q in schemes.items()}
        )
        for name in [*(f"{each}.weight" for each in schemes), *find_norms(model.blocks[layer])]:
            model.stored_dtype(layer, name)


def _check_tables(model: BlockModel, shape: ModelShape) -> None:
    if model.is_tied != shape.tied:
        raise GsqflowError(
            f"The plan misjudged whether {model.table_names[1]} is tied to the embedding. State "
            f'"tie_word_embeddings": {str(model.is_tied).lower()} in the model\'s config.json.'
        )
    stored = [name for name in model.table_names if name in model.source_keys]
    if len(stored) < (1 if shape.tied else 2):
        raise GsqflowError("The model's weight files lack its embedding or its head.")


def _check_experts(model: BlockModel, layer: int, shape: ModelShape) -> None:
    real, planned = model.experts(layer), shape.experts_of(layer)
    found = real and (real.local_name, real.count)
    if found == (planned and (planned.module, planned.count)):
        return
    problem = "has other experts than" if real else "lacks a known kind of the experts that"
    reason = f"layer {layer} {problem} config.json suggests"
    raise GsqflowError(f"{model.config.model_type} models are not supported: {reason}.")


def _other_matrices(model: BlockModel, layer: int) -> list[str]:
    """Return the matrices that belong to no linear, router or routed expert."""
    block, experts = model.blocks[layer], model.experts(layer)
    known = {*find_linears(block), *router_names(block)}
    known |= {experts.local_name} if experts else set()
    return [
        name.removesuffix(".weight")
        for name, parameter in block.named_parameters()
        # A depthwise convolution is stored as [channels, 1, kernel], and stays as it is.
        if parameter.ndim > 1 and parameter.shape[1] > 1 and name.rpartition(".")[0] not in known
    ]
