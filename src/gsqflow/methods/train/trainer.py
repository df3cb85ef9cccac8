"""Training all weights on next-token loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gsqflow.config.train import Optimizing
from gsqflow.device import matmul_type, precision
from gsqflow.log import logger
from gsqflow.methods.train.rows import Batch, Row
from gsqflow.models.rounding import TOKENS, median_kl
from gsqflow.seeds import derive_seed
from gsqflow.training.adam import Adam
from gsqflow.training.objectives.base import micro_batches
from gsqflow.training.rounding import round_without_bias
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import batch_at
from gsqflow.training.whole_model import WholeModelTrainer, local_part, sum_over_batches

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
        self,
        model: Any,
        stored_type: torch.dtype,
        data: TrainingData,
        settings: Optimizing,
        seed: int,
        runtime: Runtime,
    ) -> None:
        """The held-out scores are those of the weights as they are stored, in `stored_type`."""
        self._model, self._data, self._batch, self._seed = model, data, settings.batch, seed
        assert settings.rate
        groups = [(settings.rate, dict(model.named_parameters()))]
        adam = Adam(groups, EPSILON, settings.weight_decay)
        super().__init__(
            adam,
            settings,
            runtime,
            "train.rate",
            may_diverge_at_once=False,
            accuracy=self._held_out_accuracy,
        )
        self._stored_type, self._matmul_type = stored_type, matmul_type(runtime.device)

    def avoid_harmful_bfloat16(self, most_kl: float) -> None:
        """Train in float32 if bfloat16 alone moves the model further than `most_kl`."""
        if self._matmul_type == torch.bfloat16 and not self._bfloat16_kl() <= most_kl:
            logger.info("Training in float32, since bfloat16 would spoil this model")
            self._matmul_type = torch.float32

    def train(self) -> dict[str, Any]:
        """Leave the parameters as those of the best step are stored, and return the metrics."""
        initial, best = self.run()
        self._round()
        metrics = {
            "initial_loss": initial.loss,
            "trained_loss": best.loss,
            "best_step": best.step,
            "kept": "trained" if best.step else "initial",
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
            yield weight * self._summed_loss(self._matmul_type, rows[part])

    def held_out_loss(self) -> float:
        held_out, size = self._data.held_out, self._data.micro_batch
        # A short fine-tune gains little more than bfloat16's matmuls would blur.
        summed = partial(self._summed_loss, torch.float32)
        with self._as_stored():
            total = sum_over_batches(summed, held_out, size, self._process_group)
        return total / sum(row.labelled for row in held_out)

    def _held_out_accuracy(self) -> float:
        if not self._data.accuracy:
            return math.nan
        with self._as_stored(), precision(self._runtime.device, self._matmul_type):
            accuracy = self._data.accuracy()
        logger.info("Held-out accuracy after %d steps: %.3f", self.state.steps_done, accuracy)
        return accuracy

    def _summed_loss(self, dtype: torch.dtype, rows: Sequence[Row]) -> Tensor:
        with precision(self._runtime.device, dtype):
            return summed_loss(self._model, Batch.of(rows, self._runtime.device))

    def _bfloat16_kl(self) -> float:
        device = self._runtime.device
        tokens = torch.tensor([self._data.held_out[0].tokens[:TOKENS]], device=device)
        with self._as_stored():
            expected = self._model(input_ids=tokens, use_cache=False).logits
            with precision(device, torch.bfloat16):
                kl = median_kl(expected, self._model(input_ids=tokens, use_cache=False).logits)
        # As a mean, so that processes on unlike devices still agree.
        return float(self._process_group.sum(torch.tensor(kl))) / self._process_group.size

    @contextmanager
    def _as_stored(self) -> Iterator[None]:
        """Score the rounded weights. The exact ones wait in the room that gradients take."""
        parameters = list(self._adam.parameters.values())
        with torch.no_grad():
            exact = [parameter.clone() for parameter in parameters]
            self._round()
            self._model.eval()
            yield
            if self._process_group.size > 1:
                self._model.reshard()  # or FSDP would train on with its gathered, rounded copies
            for parameter, values in zip(parameters, exact, strict=True):
                parameter.copy_(values)

    def _round(self) -> None:
        for parameter in self._adam.parameters.values():
            part = local_part(parameter, self._process_group)
            round_without_bias(part.values, self._stored_type, part.start)
