"""Training all weights on next-token loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gsqflow.config.train import Optimizing
from gsqflow.device import block_precision
from gsqflow.log import logger
from gsqflow.methods.train.rows import Batch, Row
from gsqflow.seeds import derive_seed
from gsqflow.training.adam import Adam
from gsqflow.training.objectives.base import micro_batches
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import batch_at
from gsqflow.training.whole_model import WholeModelTrainer, sum_over_batches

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


class Trainer(WholeModelTrainer):
    def __init__(
        self, model: Any, data: TrainingData, settings: Optimizing, seed: int, runtime: Runtime
    ) -> None:
        self._model, self._data, self._batch, self._seed = model, data, settings.batch, seed
        assert settings.rate
        groups = [(settings.rate, dict(model.named_parameters()))]
        adam = Adam(groups, EPSILON, settings.weight_decay)
        super().__init__(
            adam,
            settings,
            runtime,
            "train.rate",
            may_keep_start=False,
            accuracy=self._held_out_accuracy,
        )

    def train(self) -> dict[str, Any]:
        """Leave the parameters as they were at the best step, and return the metrics."""
        initial, best = self.run()
        if best.loss >= initial.loss:
            logger.warning("Training didn't lower the held-out loss. Try another train.rate.")
        metrics = {
            "initial_loss": initial.loss,
            "trained_loss": best.loss,
            "best_step": best.step,
            "kept": "trained",
        }
        return metrics | ({"accuracy": best.accuracy} if self._data.accuracy else {})

    def micro_batch_losses(self, step: int) -> Iterator[Tensor]:
        process_group = self._process_group
        batch = self._data.rows(batch_at(step, self._batch, self._data.count, self._seed))
        rows = [batch[place] for place in process_group.share(len(batch))]
        # Each labelled token of the batch counts equally.
        weight = process_group.size / sum(row.labelled for row in batch)
        torch.manual_seed(derive_seed(self._seed, "dropout", step, process_group.rank))
        self._model.train()
        for part in micro_batches(len(rows), self._data.micro_batch):
            yield weight * self._summed_loss(rows[part])

    def held_out_loss(self) -> float:
        held_out, size = self._data.held_out, self._data.micro_batch
        self._model.eval()
        total = sum_over_batches(self._summed_loss, held_out, size, self._process_group)
        return total / sum(row.labelled for row in held_out)

    def _held_out_accuracy(self) -> float:
        if not self._data.accuracy:
            return math.nan
        with block_precision(self._runtime.device):
            accuracy = self._data.accuracy()
        logger.info("Held-out accuracy after %d steps: %.3f", self.state.steps_done, accuracy)
        return accuracy

    def _summed_loss(self, rows: Sequence[Row]) -> Tensor:
        with block_precision(self._runtime.device):
            return summed_loss(self._model, Batch.of(rows, self._runtime.device))
