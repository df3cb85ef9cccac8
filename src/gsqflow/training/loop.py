"""A job's training steps: resumed from a checkpoint, validated, reported and saved."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.device import mark, wait_for
from gsqflow.jobs.checkpoints import Checkpoints
from gsqflow.jobs.io import JobIO

logger = logging.getLogger("gsqflow.training")

STEPS_IN_FLIGHT = 2  # launched and not yet done; more would only delay a stop


class Stepper(Protocol):
    steps_done: int
    losses: Tensor  # with a place for every step

    def step(self) -> None: ...

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor]) -> None: ...


def take_steps(job: JobIO, trainer: Stepper, every: int, validate: Callable[[], object]) -> None:
    """Call `validate` after `every` so many steps, but not after the last."""
    checkpoints, reports = Checkpoints(job), _LossReports(job, trainer.losses)
    if state := checkpoints.load():
        trainer.restore(state)
        logger.info("Resuming after step %d", trainer.steps_done)
    del state
    # A signal now ends in a checkpoint or, after the last step, in the finished result.
    job.signals.defer()
    job.process_group.any(
        True
    )  # fails if a process has just stopped, where a GPU's collective would hang
    try:
        while trainer.steps_done < len(trainer.losses):
            trainer.step()
            reports.add(trainer.steps_done)
            if trainer.steps_done % every == 0 and trainer.steps_done < len(trainer.losses):
                validate()
            checkpoints.after_step(trainer.state)
    finally:
        reports.catch_up(0)


class _LossReports:
    """Reports each step's loss once a GPU has come that far, so that it never stands idle."""

    def __init__(self, job: JobIO, losses: Tensor) -> None:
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
