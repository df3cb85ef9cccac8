"""Distillation: training the packed model to put out what the original does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gsqflow.config.distill import Distill
from gsqflow.device import block_precision, unused_bytes
from gsqflow.log import logger
from gsqflow.methods.distill.layers import Chain, original_layer
from gsqflow.methods.distill.loss import DistillationLoss
from gsqflow.models.block_model import BlockModel
from gsqflow.training.adam import Adam
from gsqflow.training.objectives.base import micro_batches
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import batch_at
from gsqflow.training.whole_model import WholeModelTrainer, sum_over_batches

# Given windows' numbers and their tokens, returns the original's outputs.
Teacher = Callable[[Sequence[int], Tensor], list[Tensor]]


class LiveTeacher:
    """Runs the original model beside the student."""

    def __init__(self, model: BlockModel, all_layers: bool, runtime: Runtime) -> None:
        self._model, self._all_layers = model, all_layers
        layers = (original_layer(model, number) for number in range(len(model.blocks)))
        self.chain = Chain(layers, runtime.process_group, runtime.device)

    def __call__(self, _windows: Sequence[int], tokens: Tensor) -> list[Tensor]:
        states = self._model.embed(tokens)
        return self.chain(states.hidden, states.side, self._all_layers)


@dataclass(frozen=True)
class DistillationData:
    """The windows, which are read as they are needed, and what the original makes of them."""

    tokens: Callable[[Sequence[int]], Tensor]
    teacher: Teacher
    held_out: range  # the windows before these are trained on
    micro_batch: int
    seed: int  # of their order


class Distiller(WholeModelTrainer):
    def __init__(
        self,
        student: Chain,
        ends: BlockModel,
        original: BlockModel,
        data: DistillationData,
        settings: Distill,
        runtime: Runtime,
    ) -> None:
        """The student has the embedding and the head of `ends`, which may be the original."""
        self._student, self._ends, self._original = student, ends, original
        self._data, self._settings = data, settings
        self._loss = DistillationLoss(ends, original, settings.losses)

        named = dict(student.named_parameters())
        gains = {name: named[name] for name in named if name.endswith(".gains")}
        latents = {name: named[name] for name in named if name.endswith(".latents")}
        assert settings.rate
        groups, lr_keys = [(settings.rate, gains)], "distill.rate"
        if latents:
            assert settings.code_rate
            groups.append((settings.code_rate, latents))
            lr_keys += " or distill.code_rate"
        super().__init__(Adam(groups), settings, runtime, lr_keys, may_diverge_at_once=True)
        self._is_settled = student.device.type != "cuda"

    def distill(self) -> dict[str, Any]:
        """Leave the student as it was at its least held-out loss, and return the metrics."""
        with ExitStack() as held:
            for model in dict.fromkeys((self._ends, self._original)):
                held.enter_context(model.ends())
                model.cast(model.model)
            packed, best = self.run()
        if not best.step:
            logger.warning(
                "Distillation never lowered the held-out loss, so the packed layers are exported. "
                "Try a lower %s. If distill.data is another kind of text than data, mix the two.",
                self.lr_keys,
            )
        return {
            "packed_loss": packed.loss,
            "distilled_loss": best.loss,
            "best_step": best.step,
            "kept": "distilled" if best.step else "packed",
        }

    def step(self) -> None:
        super().step()
        if not self._is_settled:  # the first step has shown how much memory a step takes
            self._is_settled = True
            room = self._student.settle(unused_bytes(self._student.device))
            if isinstance(self._data.teacher, LiveTeacher):
                self._data.teacher.chain.settle(room)

    def micro_batch_losses(self, step: int) -> Iterator[Tensor]:
        batch = batch_at(step, self._settings.batch, self._data.held_out.start, self._data.seed)
        windows = [batch[place] for place in self._process_group.share(len(batch))]
        self._student.train()
        for part in micro_batches(len(windows), self._data.micro_batch):
            yield self._mean_loss(windows[part]) * len(windows[part]) / len(windows)

    def held_out_loss(self) -> float:
        self._student.eval()
        windows = list(self._data.held_out)
        return sum_over_batches(self._mean_loss, windows, 1, self._process_group) / len(windows)

    def _mean_loss(self, windows: Sequence[int]) -> Tensor:
        tokens = self._data.tokens(windows)
        with block_precision(self._student.device):
            with torch.no_grad():
                states = self._ends.embed(tokens)
                targets = self._data.teacher(windows, tokens)
            all_layers = bool(self._settings.losses.hidden)
            outputs = self._student(states.hidden, states.side, all_layers)
            return self._loss(outputs, targets, tokens)
