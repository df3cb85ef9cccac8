"""Train a layer's binary factors, their scales and its norm weights."""

from dataclasses import replace
from functools import partial

from gsqflow.objectives.block import BlockObjective
from gsqflow.objectives.workspace import Workspace
from gsqflow.quant.factor_training import FactorTrainer
from gsqflow.quant.factors import FactoredBlock
from gsqflow.quant.step import Schedule
from gsqflow.quant.trained_linear import Engine
from gsqflow.quant.training import Objective
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.training import train_or_keep
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import WEIGHTS


def run(job: Context) -> Figures:
    start = FactoredBlock.from_tensors(job.load("factorize", WEIGHTS))
    activations, gumbel = job.activations(), job.recipe.gumbel
    moving = start if gumbel.train_norms else FactoredBlock(start.linears, {})

    def trainer(objective: Objective, schedule: Schedule, _: Engine) -> FactorTrainer:
        gradient, rate = job.recipe.quant.sign_gradient, job.settings["logit_rate"]
        return FactorTrainer(moving, gradient, rate, objective, schedule, job.team)

    with job.model().block(job.layer) as block:
        array = LINEAR_TARGETS if block.experts else TARGETS
        streams = activations.quantized, activations.targets(partial(map, block), array)

        def objective(workspace: Workspace) -> Objective:
            # Each call swaps the linears' code, which a compiled block wouldn't follow.
            plain = replace(workspace, compiled=False)
            return BlockObjective(block, start.linears, *streams, job.config.data.sequences, plain)

        one_draw = gumbel.model_copy(update={"noise_batch": None})
        trained, figures = train_or_keep(job, one_draw, start, objective, trainer)
    hard = {name: factors.hardened() for name, factors in trained.linears.items()}
    job.save(WEIGHTS, FactoredBlock(hard, trained.norms).tensors())
    return figures
