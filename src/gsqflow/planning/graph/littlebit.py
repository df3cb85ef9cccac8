"""The jobs that turn a layer into binary low-rank factors."""

from gsqflow.config.recipe import LITTLEBIT, Recipe
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.formats.widths import nominal_bits
from gsqflow.models.shape import ModelShape
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.graph.factors import FACTOR_TRAIN, FACTORIZE
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.method import LayerJobs, Method
from gsqflow.planning.resolve.choice import choose_layers

FACTOR_SEQUENCES = 8  # enough to measure how loud each input is


def _check(config: Config, shape: ModelShape) -> None:
    recipes = config.recipes
    if any(nominal_bits(recipe.quant.bits) > 1 for recipe in recipes):
        raise GsqflowError("With `method: littlebit`, set quant.bits from 0.1 to 1.")
    clashes = {
        "target_bits": config.target_bits,
        "target_size": config.target_size,
        "a quantized embedding or head": config.tables,
        "allocation": config.allocation,
        "bits in a pattern": any(rule.bits for rule in config.include),
        "GGUF": "gguf" in config.export or config.formats or any(r.quant.format for r in recipes),
        "init": any(recipe.init != "gptq" for recipe in recipes),
        "staged phases": any(recipe.phases == "staged" for recipe in recipes),
    }
    if found := [name for name, clash in clashes.items() if clash]:
        raise GsqflowError(f"`method: littlebit` can't go with {found[0]}.")
    if any(choice.experts for choice in choose_layers(config, shape).values()):
        raise GsqflowError(
            "`method: littlebit` can't factor routed experts. Add `exclude: experts`."
        )


def _jobs(place: LayerJobs, recipe: Recipe) -> list[Job]:
    config, inputs = place.config, {"activations": place.activations}
    ranks = recipe.quant.model_dump(include={"bits", "residual", "kv_factor"})
    windows = {"sequences": min(recipe.hessian.sequences, config.data.sequences, FACTOR_SEQUENCES)}
    patterns = place.patterns(with_bits=False)
    initial = place.job(FACTORIZE, ranks | windows | patterns, inputs, lineage=place.lineage)
    gradient = {"sign_gradient": recipe.quant.sign_gradient}
    training = recipe.gumbel.for_factors(config.defaults) | gradient
    trained = place.job(FACTOR_TRAIN, training, {"factorize": initial} | inputs)
    stored = {"method": LITTLEBIT} | ranks | gradient | patterns
    return [initial, trained, place.pack({}, {"linears": trained}, stored)]


def _notices(sizes: Sizes) -> list[str]:
    notices, bits = [], sizes.bits_per_weight
    if "hf" in sizes.config.export:
        notices.append("Stock transformers can't load binary factors. `gsqflow.load` does.")
    if bits > 1.05 * float(sizes.config.quant.bits):
        notices.append(
            f"With the least rank and kv_factor, these factors take {bits:.3f} bits a weight."
        )
    return notices


METHOD = Method(
    name=LITTLEBIT,
    credit="binary low-rank factors (LittleBit, arXiv 2506.13771)",
    jobs=_jobs,
    training=FACTOR_TRAIN,
    check=_check,
    notices=_notices,
    stock_loaders_read_it=False,
)
