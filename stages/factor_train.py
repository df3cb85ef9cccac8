"""Train a layer's binary factors, their scales and its norm weights."""

from dataclasses import replace
from functools import partial

from gsqflow.formats.binary_factors import FactoredBlock
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.jobs.training import train_or_keep
from gsqflow.methods.gsq.trained_linear import Engine
from gsqflow.methods.gsq.trainer import Objective
from gsqflow.methods.littlebit.trainer import FactorTrainer
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import WEIGHTS
from gsqflow.training.objectives.block import BlockObjective
from gsqflow.training.objectives.workspace import Workspace
from gsqflow.training.schedule import Schedule


def run(job: JobIO) -> Metrics:
    start = FactoredBlock.from_tensors(job.load("factorize", WEIGHTS))
    activations, gumbel = job.activations(), job.recipe.gumbel
    moving = start if gumbel.train_norms else FactoredBlock(start.linears, {})

    def trainer(objective: Objective, schedule: Schedule, _: Engine) -> FactorTrainer:
        gradient, rate = job.recipe.quant.sign_gradient, job.settings["logit_rate"]
        return FactorTrainer(moving, gradient, rate, objective, schedule, job.process_group)

    with job.model().block(job.layer) as block:
        array = LINEAR_TARGETS if block.experts else TARGETS
        streams = activations.quantized, activations.targets(partial(map, block), array)

        def objective(workspace: Workspace) -> Objective:
            # Each call swaps the linears' code, which a compiled block wouldn't follow.
            plain = replace(workspace, compiled=False)
            return BlockObjective(block, start.linears, *streams, job.config.data.sequences, plain)

        one_draw = gumbel.model_copy(update={"noise_batch": None})
        trained, metrics = train_or_keep(job, one_draw, start, objective, trainer)
    hard = {name: factors.hardened() for name, factors in trained.linears.items()}
    job.save(WEIGHTS, FactoredBlock(hard, trained.norms).tensors())
    return metrics
