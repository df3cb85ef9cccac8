"""What the stages that train a layer share: keeping only a result that is better."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from gsqflow.config.groups import QK
from gsqflow.config.recipe import Gumbel, Quant
from gsqflow.errors import GsqflowError
from gsqflow.formats.binary_factors import FactoredBlock
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import Grid
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.gsq.logits import Prior
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit
from gsqflow.methods.gsq.trainer import BlockTrainer, Objective, mean_loss
from gsqflow.methods.gsq.tuning import tune
from gsqflow.seeds import derive_seed
from gsqflow.store.layout import LOSSES
from gsqflow.tensor_files import UNROUNDED
from gsqflow.training.loop import Stepper, take_steps
from gsqflow.training.objectives.workspace import Workspace
from gsqflow.training.schedule import Schedule

logger = logging.getLogger("gsqflow.gumbel")

Weights = TypeVar("Weights", QuantizedBlock, FactoredBlock)
Result = TypeVar("Result", covariant=True)
Build = Callable[[Workspace], Objective]


class Trainer(Stepper, Protocol[Result]):
    validations: Tensor

    def describe(self) -> str: ...

    def validate(self, sequences: Sequence[int]) -> tuple[float, float]: ...

    def result(self) -> Result: ...


def improve(
    job: JobIO,
    start: QuantizedBlock,
    schemes: Mapping[str, Quant],
    build: Build,
    baseline: QuantizedBlock | None = None,
) -> tuple[QuantizedBlock, Metrics]:
    """Train codes through the Gumbel relaxation."""
    gumbel = job.recipe.gumbel.on_hessian() if job.job.phase == QK else job.recipe.gumbel
    moving = start if gumbel.train_norms else QuantizedBlock(start.linears, {})

    def trainer(objective: Objective, schedule: Schedule, engine: Engine) -> BlockTrainer:
        linears = _linear_starts(job, schemes, gumbel, schedule)
        return BlockTrainer(moving, linears, objective, schedule, engine)

    return train_or_keep(job, gumbel, start, build, trainer, baseline)


def train_or_keep(
    job: JobIO,
    gumbel: Gumbel,
    start: Weights,
    build: Build,
    make_trainer: Callable[[Objective, Schedule, Engine], Trainer[Weights]],
    baseline: Weights | None = None,
) -> tuple[Weights, Metrics]:
    """Return whichever has the least held-out loss: `start`, what training makes of it, or the
    `rival` from a file that is being refined."""
    schedule, held_out = _schedule(job, gumbel), held_out_windows(job)
    losses, validations = torch.zeros(0), torch.zeros(0, 3)
    with TemporaryDirectory(dir=job.folder) as folder:
        engine, workspace = tune(job, schedule, start.weight_count, held_out, Path(folder))
        objective = build(workspace)
        results: dict[str, Weights] = {"gptq": start} | ({"file": baseline} if baseline else {})
        found = {
            n: mean_loss(objective, each.parameters(), held_out) for n, each in results.items()
        }
        if not math.isfinite(found["gptq"]):
            raise GsqflowError(
                f"Layer {job.layer}'s output holds NaN or infinite values before training."
            )
        if schedule.steps:
            trainer = make_trainer(objective, schedule, engine)
            logger.info("Training with %s", trainer.describe())
            take_steps(job, trainer, job.config.validation_steps, partial(_validate, job, trainer))
            found["trained"] = _validate(job, trainer)
            results["trained"] = start | trainer.result()
            losses, validations = trainer.losses, trainer.validations
            if not math.isfinite(found["trained"]):
                logger.warning("Training diverged, so its start is kept. Lower the rates.")

    finite = {name: loss for name, loss in found.items() if math.isfinite(loss)}
    kept = min(finite, key=finite.__getitem__)
    job.save(LOSSES, {"training_loss": losses, "held_out_loss": validations})
    return results[kept], {
        **{f"{name}_loss": finite.get(name) for name in (*results, "trained")},
        "kept": kept,
        "flipped_share": results[kept].flipped_share(start),
    }


def held_out_windows(job: JobIO) -> range:
    data = job.config.data
    return range(data.sequences, data.sequences + data.held_out)


def _schedule(job: JobIO, gumbel: Gumbel) -> Schedule:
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
    job: JobIO, schemes: Mapping[str, Quant], gumbel: Gumbel, schedule: Schedule
) -> dict[str, LinearInit]:
    unrounded, starts = job.load("gptq", UNROUNDED), {}
    for name, scheme in schemes.items():
        rates = gumbel.resolved(scheme.bits)
        prior = Prior(
            random=gumbel.logits == "paper",
            shifts=gumbel.shifts,
            factored=gumbel.ternary == "mask_and_sign",
            seed=derive_seed(schedule.seed, "logits", name),
        )
        starts[name] = LinearInit(
            unrounded[name],
            Grid(scheme.bits),
            rates["logit_rate"],
            rates["scale_rate"],
            prior,
            relative=gumbel.scale_steps == "relative",
            signed=scheme.scales == "signed",
        )
    return starts


def _validate(job: JobIO, trainer: Trainer[Any]) -> float:
    """Log both held-out losses, and return that of the hard codes."""
    soft, hard = trainer.validate(held_out_windows(job))
    logger.info(
        "Held-out loss after %d steps: soft %.6g, hard %.6g", trainer.steps_done, soft, hard
    )
    return hard
