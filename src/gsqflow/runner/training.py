"""What the training stages share: checkpointed steps, and keeping only a result that is better."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gsqflow.config.schema import Gumbel
from gsqflow.errors import GsqflowError
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.grid import Grid
from gsqflow.quant.training import BlockTrainer, LinearStart, Objective, Schedule, mean_loss
from gsqflow.runner.checkpoints import Checkpoints
from gsqflow.runner.context import Context, Figures
from gsqflow.seeds import derive_seed
from gsqflow.tensor_files import LOSSES, UNROUNDED, WEIGHTS

logger = logging.getLogger("gsqflow.gumbel")


def improve(
    job: Context, start: QuantizedBlock, bits: Mapping[str, int], objective: Objective
) -> Figures:
    """Train, and save the result if its held-out loss is below that of `start`, else `start`."""
    data = job.config.data
    held_out = range(data.sequences, data.sequences + data.held_out)
    gptq_loss = mean_loss(objective, start, held_out)
    if not math.isfinite(gptq_loss):
        raise GsqflowError(f"Layer {job.layer}'s output holds NaN or infinite values after GPTQ.")
    trained, losses, trained_loss = start, torch.zeros(0), math.nan
    if job.settings["steps"]:
        trained, losses = _train(job, start, bits, objective)
        trained_loss = mean_loss(objective, trained, held_out)
        if not math.isfinite(trained_loss):
            logger.warning("Training diverged, so the GPTQ result is kept. Lower the rates.")

    improved = trained_loss < gptq_loss
    job.save(WEIGHTS, (trained if improved else start).tensors())
    job.save(LOSSES, {"training_loss": losses})
    return {
        "gptq_loss": gptq_loss,
        "trained_loss": trained_loss if math.isfinite(trained_loss) else None,
        "kept": "trained" if improved else "gptq",
        "flipped_share": trained.flipped_share(start) if improved else 0.0,
    }


def _train(
    job: Context, start: QuantizedBlock, bits: Mapping[str, int], objective: Objective
) -> tuple[QuantizedBlock, Tensor]:
    gumbel = job.config.recipe(job.layer).gumbel
    schedule = Schedule(
        gumbel.steps, gumbel.batch, job.settings["scale_rate"], gumbel.kappa, gumbel.tau
    )
    linears = {
        name: _linear_start(unrounded, bits[name], gumbel)
        for name, unrounded in job.load("gptq", UNROUNDED).items()
    }
    shard = () if job.job.shard is None else (job.job.experts.start,)
    seed = derive_seed(job.config.seed, job.layer, job.job.stage, *shard)
    trainer = BlockTrainer(start, linears, schedule, seed)
    del linears
    checkpoints = Checkpoints(job)
    if state := checkpoints.load():
        trainer.restore(state)
        logger.info("Resuming after step %d", trainer.steps_done)
    # A signal now ends in a checkpoint or, after the last step, in the finished result.
    job.signals.defer()
    while trainer.steps_done < schedule.steps:
        loss = trainer.step(objective, job.config.data.sequences)
        logger.info("Step %d of %d: loss %.6g", trainer.steps_done, schedule.steps, loss)
        job.report(trainer.steps_done, schedule.steps, loss)
        checkpoints.after_step(trainer.state())
    return trainer.result(), trainer.losses


def _linear_start(unrounded: Tensor, bits: int, gumbel: Gumbel) -> LinearStart:
    settings = gumbel.resolved(bits)
    return LinearStart(unrounded, Grid(bits), settings["logit_rate"], settings["scale_rate"])
