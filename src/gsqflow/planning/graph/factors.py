"""The stages that find and train a layer's binary factors."""

from gsqflow.config.recipe import LITTLEBIT, Gumbel, Quant, Recipe
from gsqflow.config.schema import Config
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.layers import PACK, LayerJobs, PackSettings
from gsqflow.planning.graph.result_files import LOSSES, WEIGHTS
from gsqflow.planning.graph.settings import Calibration, LayerSettings, SchemeSettings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, Launch, Stage

FACTOR_SEQUENCES = 8  # enough to measure how loud each input is


class FactorizeSettings(SchemeSettings):
    sequences: int


FACTORIZE = Stage(
    name="factorize",
    version=1,
    settings=FactorizeSettings,
    inputs=("activations",),
    folders=LAYER_FOLDERS,
    files=(WEIGHTS,),
)


class FactorTrainSettings(LayerSettings):
    gumbel: Gumbel
    sign_gradient: str
    calibration: Calibration


def _launch(settings: FactorTrainSettings, config: Config) -> Launch:
    return Launch(config.gpus if settings.gumbel.steps else 1)


FACTOR_TRAIN = Stage(
    name="factor_train",
    version=1,
    settings=FactorTrainSettings,
    inputs=("factorize", "activations"),
    folders=LAYER_FOLDERS,
    files=(WEIGHTS, LOSSES),
    launch=_launch,
    trains=True,
    initialized_by="factorize",
)


def factor_jobs(place: LayerJobs, recipe: Recipe) -> list[Job]:
    layer, inputs = place.layer, {"activations": place.activations}
    patterns, gradient = place.patterns(with_bits=False), recipe.quant.sign_gradient
    ranks = Quant(
        method=LITTLEBIT, **recipe.quant.model_dump(include={"bits", "residual", "kv_factor"})
    )
    sequences = min(recipe.hessian.sequences, place.calibration.sequences, FACTOR_SEQUENCES)
    factorizing = FactorizeSettings(
        layer=layer, quant=ranks, patterns=patterns, sequences=sequences
    )
    initial = place.job(FACTORIZE, factorizing, inputs, lineage=place.lineage)
    training = FactorTrainSettings(
        layer=layer,
        gumbel=recipe.gumbel.for_factors(),
        sign_gradient=gradient,
        calibration=place.calibration,
    )
    trained = place.job(FACTOR_TRAIN, training, {"factorize": initial} | inputs)
    quant = ranks.model_copy(update={"sign_gradient": gradient})
    stored = SchemeSettings(layer=layer, quant=quant, patterns=patterns)
    pack = place.job(PACK, PackSettings(bits=None, stored=stored), {"linears": trained})
    return [initial, trained, pack]
