"""What the training stages share: checkpointed steps, and keeping only a result that is better."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from gsqflow.config.groups import QK
from gsqflow.config.recipe import Gumbel, Quant
from gsqflow.device import mark, wait_for
from gsqflow.errors import GsqflowError
from gsqflow.objectives.workspace import Workspace
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.grid import Grid
from gsqflow.quant.logits import Prior
from gsqflow.quant.step import Schedule
from gsqflow.quant.trained_linear import LinearStart
from gsqflow.quant.training import BlockTrainer, Objective, mean_loss
from gsqflow.runner.checkpoints import Checkpoints
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.tuning import tune
from gsqflow.seeds import derive_seed
from gsqflow.tensor_files import LOSSES, UNROUNDED

logger = logging.getLogger("gsqflow.gumbel")

STEPS_IN_FLIGHT = 2  # launched and not yet done; more would only delay a stop


def improve(
    job: Context,
    start: QuantizedBlock,
    schemes: Mapping[str, Quant],
    build: Callable[[Workspace], Objective],
) -> tuple[QuantizedBlock, Figures]:
    """Train, and return the result if its held-out loss is below that of `start`, else `start`."""
    gumbel = job.recipe.gumbel.on_hessian() if job.job.phase == QK else job.recipe.gumbel
    schedule, held_out = _schedule(job, gumbel), held_out_windows(job)
    weights = sum(weight.codes.numel() for weight in start.linears.values())
    trained, trained_loss = start, math.nan
    losses, validations = torch.zeros(0), torch.zeros(0, 3)
    with TemporaryDirectory(dir=job.folder) as folder:
        engine, workspace = tune(job, schedule, weights, held_out, Path(folder))
        objective = build(workspace)
        gptq_loss = mean_loss(objective, start.parameters(), held_out)
        if not math.isfinite(gptq_loss):
            raise GsqflowError(
                f"Layer {job.layer}'s output holds NaN or infinite values after GPTQ."
            )
        if schedule.steps:
            moving = start if gumbel.train_norms else QuantizedBlock(start.linears, {})
            trainer = BlockTrainer(
                moving, _linear_starts(job, schemes, gumbel, schedule), objective, schedule, engine
            )
            logger.info("Training with %s", trainer.describe())
            _train(job, trainer, schedule.steps)
            trained_loss = _validate(job, trainer)
            trained, losses, validations = (
                start | trainer.result(),
                trainer.losses,
                trainer.validations,
            )
            if not math.isfinite(trained_loss):
                logger.warning("Training diverged, so the GPTQ result is kept. Lower the rates.")

    improved = trained_loss < gptq_loss
    job.save(LOSSES, {"training_loss": losses, "held_out_loss": validations})
    return trained if improved else start, {
        "gptq_loss": gptq_loss,
        "trained_loss": trained_loss if math.isfinite(trained_loss) else None,
        "kept": "trained" if improved else "gptq",
        "flipped_share": trained.flipped_share(start) if improved else 0.0,
    }


def held_out_windows(job: Context) -> range:
    data = job.config.data
    return range(data.sequences, data.sequences + data.held_out)


def _schedule(job: Context, gumbel: Gumbel) -> Schedule:
    shard = () if job.job.shard is None else (job.job.experts.start,)
    phase = (job.job.phase,) if job.job.phase else ()
    return Schedule(
        steps=gumbel.steps,
        batch=gumbel.batch,
        norm_rate=job.settings["scale_rate"],
        kappa=gumbel.kappa,
        tau=gumbel.tau,
        sequences=job.config.data.sequences,
        seed=derive_seed(job.config.seed, job.layer, job.job.stage, *shard, *phase),
        draws=gumbel.draws,
        decay=gumbel.decay,
        warmup=gumbel.warmup,
        clip=gumbel.clip,
    )


def _linear_starts(
    job: Context, schemes: Mapping[str, Quant], gumbel: Gumbel, schedule: Schedule
) -> dict[str, LinearStart]:
    unrounded, starts = job.load("gptq", UNROUNDED), {}
    for name, scheme in schemes.items():
        rates = gumbel.resolved(scheme.bits)
        prior = Prior(
            random=gumbel.logits == "paper",
            shifts=gumbel.shifts,
            factored=gumbel.ternary == "mask_and_sign",
            seed=derive_seed(schedule.seed, "logits", name),
        )
        starts[name] = LinearStart(
            unrounded[name],
            Grid(scheme.bits),
            rates["logit_rate"],
            rates["scale_rate"],
            prior,
            relative=gumbel.scale_steps == "relative",
            signed=scheme.scales == "signed",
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
            if trainer.steps_done % job.config.validation_steps == 0 and trainer.steps_done < steps:
                _validate(job, trainer)
            checkpoints.after_step(trainer.state)
    finally:
        reports.catch_up(0)


def _validate(job: Context, trainer: BlockTrainer) -> float:
    """Log both held-out losses, and return that of the hard codes."""
    soft, hard = trainer.validate(held_out_windows(job))
    logger.info(
        "Held-out loss after %d steps: soft %.6g, hard %.6g", trainer.steps_done, soft, hard
    )
    return hard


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
