"""The stages that find and train a layer's binary factors."""

from gsqflow.config.recipe import LITTLEBIT, Gumbel, Quant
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
    settings=FactorizeSettings,
    inputs=("activations",),
    job_names=LAYER_FOLDERS,
    files=(WEIGHTS,),
    consumer=PACK.name,
)


class FactorTrainSettings(LayerSettings):
    gumbel: Gumbel
    sign_gradient: str
    calibration: Calibration


FACTOR_TRAIN = Stage(
    name="factor_train",
    settings=FactorTrainSettings,
    inputs=("factorize", "activations", "fisher"),
    job_names=LAYER_FOLDERS,
    files=(WEIGHTS, LOSSES),
    consumer=PACK.name,
    launch=lambda settings, config: Launch(config.gpus if settings.gumbel.steps else 1),
    trains=True,
    initialized_by="factorize",
)


def factor_jobs(place: LayerJobs) -> list[Job]:
    layer, recipe, inputs = place.layer, place.recipe, {"activations": place.activations}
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
    trained = place.job(FACTOR_TRAIN, training, {"factorize": initial} | inputs | place.for_loss)
    quant = ranks.model_copy(update={"sign_gradient": gradient})
    stored = SchemeSettings(layer=layer, quant=quant, patterns=patterns)
    pack = place.job(PACK, PackSettings(bits=None, stored=stored), {"linears": trained})
    return [initial, trained, pack]
