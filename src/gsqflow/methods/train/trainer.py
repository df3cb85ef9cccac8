"""Training all weights on next-token loss, the same alone, under torchrun and under Ray."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gsqflow.config.train import Optimizing
from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.methods.train.answering import own_batches
from gsqflow.methods.train.rows import Batch, Row
from gsqflow.seeds import derive_seed
from gsqflow.training.adam import Adam
from gsqflow.training.loop import train
from gsqflow.training.objectives.base import micro_batches
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import batch_at
from gsqflow.training.whole_model import BestStep, Diverged, rate_share

logger = logging.getLogger("gsqflow.train")

EPSILON = 1e-8


@dataclass(frozen=True)
class TrainingData:
    rows: Callable[[Sequence[int]], list[Row]]  # by their numbers
    count: int
    held_out: list[Row]
    micro_batch: int
    accuracy: Callable[[], float] | None = None  # if given, it decides which step is kept


def summed_loss(model: Any, batch: Batch) -> Tensor:
    logits = model(**batch.inputs(), use_cache=False).logits[:, :-1].float()
    return cross_entropy(logits.flatten(0, 1), batch.labels[:, 1:].flatten(), reduction="sum")


class Trainer:
    def __init__(
        self, model: Any, data: TrainingData, settings: Optimizing, seed: int, runtime: Runtime
    ) -> None:
        assert settings.rate
        self._model, self._data, self._settings, self._seed = model, data, settings, seed
        self._runtime, self._process_group = runtime, runtime.process_group
        groups = [(settings.rate, dict(model.named_parameters()))]
        self._adam = Adam(groups, EPSILON, settings.weight_decay)
        self._best = BestStep(self._adam)
        # A validation has a loss and an accuracy.
        self.state = self._best.train_state(settings.steps, 2, runtime.device, self._process_group)

    def run(self) -> dict[str, Any]:
        """Leave the parameters as they were at the best step, and return the metrics."""
        try:
            train(self, self._runtime.supervisor, self._settings.validation_steps, self.validate)
            self.validate()
        except Diverged:
            if not self.state.steps_done:
                raise GsqflowError("The untrained model's held-out loss isn't finite.") from None
            problem = f"Training diverged by step {self.state.steps_done}. Lower train.rate."
            if not self._best_row():
                raise GsqflowError(problem) from None
            logger.warning(problem)
        self._best.restore()
        (step, loss, accuracy), initial = self._best_row(), float(self.state.validations[0, 1])
        if loss >= initial:
            logger.warning("Training didn't lower the held-out loss. Try another train.rate.")
        metrics = {"initial_loss": initial, "trained_loss": loss, "best_step": int(step)}
        return (
            metrics | {"kept": "trained"} | ({"accuracy": accuracy} if self._data.accuracy else {})
        )

    def begin(self) -> None:
        if not len(self.state.validations):
            self.validate()

    def step(self) -> None:
        step, process_group = self.state.steps_done, self._process_group
        rows = self._data.rows(batch_at(step, self._settings.batch, self._data.count, self._seed))
        own = [rows[place] for place in process_group.share(len(rows))]
        # Each labelled token of the batch counts equally, and FSDP takes the processes' mean.
        weight = process_group.size / sum(row.labelled for row in rows)
        torch.manual_seed(derive_seed(self._seed, "dropout", step, process_group.rank))
        self._model.train()
        total = torch.zeros((), device=self._runtime.device)
        for part in micro_batches(len(own), self._data.micro_batch):
            loss = weight * self._summed_loss(own[part])
            loss.backward()
            total += loss.detach()
        self._adam.step(rate_share(self._settings, step), self._settings.clip)
        self.state.finish_step(process_group.sum(total) / process_group.size)

    @torch.no_grad()
    def validate(self) -> None:
        rows, step = self._data.held_out, self.state.steps_done
        self._model.eval()
        total = torch.zeros((), dtype=torch.float64)
        for own, counts in own_batches(rows, self._data.micro_batch, self._process_group):
            summed = float(self._summed_loss(own))
            total += summed if counts else 0.0
        loss = float(self._process_group.sum(total)) / sum(row.labelled for row in rows)
        logger.info("Held-out loss after %d steps: %.6g", step, loss)
        if not math.isfinite(loss):
            raise Diverged
        accuracy = math.nan
        if self._data.accuracy:
            with block_precision(self._runtime.device):
                accuracy = self._data.accuracy()
            logger.info("Held-out accuracy after %d steps: %.3f", step, accuracy)
        self.state.add_validation(loss, accuracy)
        if step and self._best_row()[0] == step:
            self._best.keep()

    def _best_row(self) -> list[float]:
        """Return the best validation after the start. The loss breaks a tie in accuracy."""
        rows = self.state.validations[1:].nan_to_num(0.0).tolist()
        return min(rows, key=lambda row: (-row[2], row[1]), default=[])

    def _summed_loss(self, rows: Sequence[Row]) -> Tensor:
        with block_precision(self._runtime.device):
            return summed_loss(self._model, Batch.of(rows, self._runtime.device))
