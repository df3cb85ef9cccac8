"""What the methods that train one layer share: keeping only a result that is better."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from gsqflow.config.recipe import Gumbel
from gsqflow.errors import GsqflowError
from gsqflow.formats.block import AnyWeight, QuantizedBlock
from gsqflow.log import logger
from gsqflow.models.block import Parameters
from gsqflow.process_group import ProcessGroup
from gsqflow.training.loop import Trainer, train
from gsqflow.training.objectives.base import Objective, Workspace, mean_loss
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import Schedule
from gsqflow.training.tuning import Tuning

BuildObjective = Callable[[Workspace], Objective]
# Results store these names, for the initial weights, a refined file's and the trained ones.
INITIAL, BASELINE, TRAINED = "gptq", "file", "trained"
# And these, for the original weights behind the quantized layers, and for plain rounding.
INHERITED, ROUNDED = "inherited", "rounded"
# Training ends early if so many steps haven't moved the held-out loss by this fraction.
FEWEST_TELLING_STEPS, LEAST_MOVEMENT = 10, 0.005


class LayerTrainer(Trainer, Protocol):
    def validate(self, sequences: Sequence[int]) -> tuple[float, float]:
        """Return and note the loss of a soft draw and of the hard codes. Training is unaffected."""

    def result(self) -> QuantizedBlock[Any]: ...


@dataclass(frozen=True)
class LayerProblem(Generic[AnyWeight]):
    """What to improve, and how to measure its loss."""

    layer: int
    initial: QuantizedBlock[AnyWeight]
    build_objective: BuildObjective
    held_out: range
    length: int  # of a window
    baseline: QuantizedBlock[AnyWeight] | None = None  # of a file that is being refined
    # Makes further weights by name, whose losses are only reported.
    references: Callable[[], dict[str, Parameters]] = dict


@dataclass(frozen=True)
class Outcome(Generic[AnyWeight]):
    block: QuantizedBlock[AnyWeight]
    metrics: dict[str, Any]
    curves: dict[str, Tensor]


def untrained(initial: QuantizedBlock[AnyWeight]) -> Outcome[AnyWeight]:
    """Keep the initial weights. With nothing to choose from, no loss is worth a pass."""
    losses = dict.fromkeys(f"{name}_loss" for name in (INHERITED, ROUNDED, INITIAL, TRAINED))
    return Outcome(initial, losses | {"kept": INITIAL, "flipped_share": 0.0}, _no_curves())


def train_and_keep_best(
    problem: LayerProblem[AnyWeight],
    make_trainer: Callable[[QuantizedBlock[AnyWeight], Objective, Tuning], LayerTrainer],
    gumbel: Gumbel,
    seed: int,
    runtime: Runtime,
) -> Outcome[AnyWeight]:
    """Return whichever has the least held-out loss: the initial, the baseline or the trained."""
    initial, held_out = problem.initial, problem.held_out
    if not gumbel.steps and not problem.baseline:
        return untrained(initial)
    schedule = Schedule(gumbel, held_out.start, seed)
    tuning = Tuning(runtime, schedule, initial.weight_count, problem.length)
    blocks = {INITIAL: initial} | ({BASELINE: problem.baseline} if problem.baseline else {})
    curves = _no_curves()
    with TemporaryDirectory(dir=runtime.scratch) as folder:
        objective = problem.build_objective(tuning.workspace(held_out, Path(folder)))
        losses = {
            name: mean_loss(objective, block.parameters(), held_out)
            for name, block in blocks.items()
        }
        if not math.isfinite(losses[INITIAL]):
            raise GsqflowError(
                f"Layer {problem.layer}'s output holds NaN or infinite values before training."
            )
        reported = {
            f"{name}_loss": mean_loss(objective, parameters, held_out)
            for name, parameters in problem.references().items()
        }
        if gumbel.steps:
            logger.info("Micro-batches of %d, %s", objective.micro_batch, objective.describe())
            trained = initial if gumbel.train_norms else QuantizedBlock(initial.linears, {})
            trainer = make_trainer(trained, objective, tuning)
            checks = _HeldOut(trainer, held_out)
            gives_up = partial(checks.shows_nothing, losses[INITIAL], gumbel, runtime.process_group)
            train(trainer, runtime.supervisor, runtime.validation_steps, checks.losses, gives_up)
            losses[TRAINED] = checks.losses()[1]
            blocks[TRAINED], curves = initial | trainer.result(), trainer.state.curves()
            if not math.isfinite(losses[TRAINED]):
                logger.warning("Training diverged, so its start is kept. Lower the rates.")

    finite = {name: loss for name, loss in losses.items() if math.isfinite(loss)}
    kept = min(finite, key=finite.__getitem__)
    metrics = {
        **{name: loss if math.isfinite(loss) else None for name, loss in reported.items()},
        **{f"{name}_loss": finite.get(name) for name in (*blocks, TRAINED)},
        "kept": kept,
        "flipped_share": blocks[kept].flipped_share(initial),
    }
    return Outcome(blocks[kept], metrics, curves)


def _no_curves() -> dict[str, Tensor]:
    return {"training_loss": torch.zeros(0), "held_out_loss": torch.zeros(0, 3)}


class _HeldOut:
    """A trainer's held-out losses, taken at most once for each step."""

    def __init__(self, trainer: LayerTrainer, windows: range) -> None:
        self._trainer, self._windows = trainer, windows
        self._by_step: dict[int, tuple[float, float]] = {}

    def losses(self) -> tuple[float, float]:
        """Return the loss of a soft draw, and that of the hard codes."""
        if (step := self._trainer.state.steps_done) not in self._by_step:
            soft, hard = self._by_step[step] = self._trainer.validate(self._windows)
            logger.info("Held-out loss after %d steps: soft %.6g, hard %.6g", step, soft, hard)
        return self._by_step[step]

    def shows_nothing(self, start: float, gumbel: Gumbel, process_group: ProcessGroup) -> bool:
        """Whether a quarter of the steps has just passed, and left both losses at the `start`.

        A worse loss is no reason to stop: at low bits, the hard codes lose first and win later.
        """
        state = self._trainer.state
        done, scheduled = state.steps_done, state.validations
        if done != gumbel.steps // 4 or done < gumbel.warmup + FEWEST_TELLING_STEPS:
            return False
        is_still = all(abs(loss - start) < LEAST_MOVEMENT * start for loss in self.losses())
        if not process_group.any(is_still)[0]:
            state.validations = scheduled  # the curve keeps to its intervals
            return False
        logger.info("Training has hardly moved the held-out loss, and so ends here.")
        return True
