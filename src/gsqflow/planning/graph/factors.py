"""The stages that find and train a layer's binary factors."""

from gsqflow.config.recipe import Gumbel
from gsqflow.planning.cost.training_cost import training_cost
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.result_files import LOSSES, WEIGHTS
from gsqflow.planning.graph.settings import Calibration, LayerSettings, SchemeSettings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, Stage, on_all_gpus


class FactorizeSettings(SchemeSettings):
    sequences: int


def _factorize_cost(load: Workload) -> Cost:
    return Cost(
        memory=load.solving_bytes,
        operations=2 * load.solving_operations(),
        traffic=load.stream_bytes,
        result_bytes=32 * load.sizes.packed_bytes(load.parts),  # a float32 for each sign
    )


FACTORIZE = Stage(
    name="factorize",
    version=1,
    settings=FactorizeSettings,
    inputs=("activations",),
    folders=LAYER_FOLDERS,
    cost=_factorize_cost,
    files=(WEIGHTS,),
)


class FactorTrainSettings(LayerSettings):
    gumbel: Gumbel
    sign_gradient: str
    calibration: Calibration


def _factor_train_cost(load: Workload) -> Cost:
    signs = 8 * load.sizes.packed_bytes(load.parts)
    # Each has a latent value and Adam's two moments, and in a step a gradient and its sum.
    return training_cost(load, 12 * signs, 8 * signs, signs)


FACTOR_TRAIN = Stage(
    name="factor_train",
    version=1,
    settings=FactorTrainSettings,
    inputs=("factorize", "activations"),
    folders=LAYER_FOLDERS,
    cost=_factor_train_cost,
    files=(WEIGHTS, LOSSES),
    launch=on_all_gpus,
    trains=True,
    initialized_by="factorize",
)
