"""The training loop: steps that are resumed, validated, reported and saved."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.device import mark, wait_for
from gsqflow.training.runtime import Supervisor
from gsqflow.training.state import TrainState

logger = logging.getLogger("gsqflow.training")

STEPS_IN_FLIGHT = 2  # launched and not yet done; more would only delay a stop


class Trainer(Protocol):
    state: TrainState

    def begin(self) -> None:
        """Get ready for the step that the state has come to."""

    def step(self) -> None: ...


def train(
    trainer: Trainer, supervisor: Supervisor, every: int, validate: Callable[[], object]
) -> None:
    """Take the remaining steps, and `validate` after `every` so many, but not after the last."""
    state, reports = trainer.state, _LossReports(supervisor, trainer.state.losses)
    supervisor.resume(state)
    trainer.begin()
    try:
        while state.steps_done < state.steps:
            trainer.step()
            reports.add(state.steps_done)
            if state.steps_done % every == 0 and state.steps_done < state.steps:
                validate()
            supervisor.after_step(state)
    finally:
        reports.catch_up(0)


class _LossReports:
    """Reports each step's loss once a GPU has come that far, so that it never stands idle."""

    def __init__(self, supervisor: Supervisor, losses: Tensor) -> None:
        self._supervisor, self._losses = supervisor, losses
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
            self._supervisor.report(done, len(self._losses), float(loss))
