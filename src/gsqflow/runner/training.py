"""What the training stages share: checkpointed steps, and keeping only a result that is better."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from gsqflow.config.schema import Gumbel
from gsqflow.device import mark, wait_for
from gsqflow.errors import GsqflowError
from gsqflow.objectives.workspace import Workspace
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.grid import Grid
from gsqflow.quant.step import Schedule
from gsqflow.quant.trained_linear import LinearStart
from gsqflow.quant.training import BlockTrainer, Objective, mean_loss
from gsqflow.runner.checkpoints import Checkpoints
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.tuning import tune
from gsqflow.seeds import derive_seed
from gsqflow.tensor_files import LOSSES, UNROUNDED, WEIGHTS

logger = logging.getLogger("gsqflow.gumbel")

STEPS_IN_FLIGHT = 2  # launched and not yet done; more would only delay a stop


def improve(
    job: Context,
    start: QuantizedBlock,
    bits: Mapping[str, int],
    build: Callable[[Workspace], Objective],
) -> Figures:
    """Train, and save the result if its held-out loss is below that of `start`, else `start`."""
    data, gumbel, schedule = job.config.data, job.config.recipe(job.layer).gumbel, _schedule(job)
    held_out = range(data.sequences, data.sequences + data.held_out)
    weights = sum(weight.codes.numel() for weight in start.linears.values())
    trained, losses, trained_loss = start, torch.zeros(0), math.nan
    with TemporaryDirectory(dir=job.folder) as folder:
        engine, workspace = tune(job, schedule, weights, held_out, Path(folder))
        objective = build(workspace)
        gptq_loss = mean_loss(objective, start, held_out)
        if not math.isfinite(gptq_loss):
            raise GsqflowError(
                f"Layer {job.layer}'s output holds NaN or infinite values after GPTQ."
            )
        if schedule.steps:
            trainer = BlockTrainer(
                start, _linear_starts(job, bits, gumbel), objective, schedule, engine
            )
            logger.info("Training with %s", trainer.describe())
            _train(job, trainer, schedule.steps)
            trained, losses = trainer.result(), trainer.losses
            del trainer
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


def _schedule(job: Context) -> Schedule:
    gumbel = job.config.recipe(job.layer).gumbel
    shard = () if job.job.shard is None else (job.job.experts.start,)
    return Schedule(
        steps=gumbel.steps,
        batch=gumbel.batch,
        norm_rate=job.settings["scale_rate"],
        kappa=gumbel.kappa,
        tau=gumbel.tau,
        sequences=job.config.data.sequences,
        seed=derive_seed(job.config.seed, job.layer, job.job.stage, *shard),
    )


def _linear_starts(job: Context, bits: Mapping[str, int], gumbel: Gumbel) -> dict[str, LinearStart]:
    starts = {}
    for name, unrounded in job.load("gptq", UNROUNDED).items():
        rates = gumbel.resolved(bits[name])
        starts[name] = LinearStart(
            unrounded, Grid(bits[name]), rates["logit_rate"], rates["scale_rate"]
        )
    return starts


def _train(job: Context, trainer: BlockTrainer, steps: int) -> None:
    checkpoints, reports = Checkpoints(job), _LossReports(job, trainer.losses)
    if state := checkpoints.load():
        trainer.restore(state)
        logger.info("Resuming after step %d", trainer.steps_done)
    del state
    # A signal now ends in a checkpoint or, after the last step, in the finished result.
    job.signals.defer()
    job.team.any(True)  # fails if a process has just stopped, where a GPU's collective would hang
    try:
        while trainer.steps_done < steps:
            trainer.step()
            reports.add(trainer.steps_done)
            checkpoints.after_step(trainer.state)
    finally:
        reports.catch_up(0)


class _LossReports:
    """Reports each step's loss once a GPU has come that far, so that it never stands idle."""

    def __init__(self, job: Context, losses: Tensor) -> None:
        self._job, self._losses = job, losses
        self._waiting: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()

    def add(self, done: int) -> None:
        loss = self._losses[done - 1].to("cpu", non_blocking=True)
        copied = mark(self._losses.device)
        self._waiting.append((done, loss, copied))
        self.catch_up(0 if copied is None else STEPS_IN_FLIGHT)

    def catch_up(self, in_flight: int) -> None:
        while len(self._waiting) > in_flight:
            done, loss, copied = self._waiting.popleft()
            wait_for(copied)
            logger.info("Step %d of %d: loss %.6g", done, len(self._losses), float(loss))
            self._job.report(done, len(self._losses), float(loss))
