"""The training loop: steps that are resumed, validated, reported and saved."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.device import mark, wait_for
from gsqflow.log import logger
from gsqflow.training.runtime import Supervisor
from gsqflow.training.state import TrainState

STEPS_IN_FLIGHT = 2  # launched and not yet done; more would only delay a stop


class Trainer(Protocol):
    state: TrainState

    def begin(self) -> None:
        """Get ready for the step that the state has come to."""

    def step(self) -> None: ...


def train(
    trainer: Trainer,
    supervisor: Supervisor,
    every: int,
    validate: Callable[[], object],
    gives_up: Callable[[], bool] = bool,
) -> None:
    """Take the remaining steps, and `validate` after `every` so many, but not after the last.

    `gives_up` is asked before a step is saved, so a resumed run can't slip past it.
    """
    state = trainer.state
    # A loss is reported only once a GPU has come that far, so that it never stands idle.
    unreported: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()

    def report_all_but(in_flight: int) -> None:
        while len(unreported) > in_flight:
            done, loss, copied = unreported.popleft()
            wait_for(copied)
            logger.info("Step %d of %d: loss %.6g", done, state.steps, float(loss))
            supervisor.report(done, state.steps, float(loss))

    supervisor.resume(state)
    trainer.begin()
    try:
        while state.steps_done < state.steps:
            trainer.step()
            loss = state.losses[state.steps_done - 1].to("cpu", non_blocking=True)
            copied = mark(state.losses.device)
            unreported.append((state.steps_done, loss, copied))
            report_all_but(0 if copied is None else STEPS_IN_FLIGHT)
            if state.steps_done % every == 0 and state.steps_done < state.steps:
                validate()
            if gives_up():
                break
            supervisor.after_step(state)
    finally:
        report_all_but(0)
