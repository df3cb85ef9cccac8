"""Train a layer's binary factors, their scales and its norm weights."""

from functools import partial

from gsqflow.activations.sets import targets_array
from gsqflow.methods.littlebit.layer import train_factors
from gsqflow.planning.graph.factors import FactorTrainSettings
from gsqflow.planning.graph.result_files import LOSSES, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.training.layer import LayerProblem
from gsqflow.training.objectives.block import BlockObjective


def run(settings: FactorTrainSettings, io: JobIO) -> Metrics:
    layer, text = settings.layer, settings.calibration
    initial, activations = io.weights("factorize"), io.inputs["activations"].activations()
    with io.model().block(layer) as block:
        targets = activations.targets(partial(map, block), targets_array(block))
        inputs, shares = activations.quantized, io.shares()
        objective = partial(BlockObjective, block, initial.linears, inputs, targets, shares)
        problem = LayerProblem(layer, initial, objective, text.held_out_windows, text.length)
        seed = derive_seed(text.seed, layer, "factor_train")
        outcome = train_factors(problem, settings.gumbel, settings.sign_gradient, seed, io.runtime)
    io.save(WEIGHTS, outcome.block.tensors())
    io.save(LOSSES, outcome.curves)
    return outcome.metrics
