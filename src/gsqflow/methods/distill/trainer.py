"""Distillation: training the packed model to put out what the original does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gsqflow.config.distill import TRIAL_RATES, Distill
from gsqflow.device import block_precision, unused_bytes
from gsqflow.log import logger
from gsqflow.methods.distill.layers import Chain, original_layer
from gsqflow.methods.distill.loss import DistillationLoss
from gsqflow.methods.distill.rate import choose_rate
from gsqflow.models.block_model import BlockModel
from gsqflow.training.adam import Adam
from gsqflow.training.objectives.base import micro_batches
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import batch_at
from gsqflow.training.whole_model import WholeModelTrainer, sum_over_batches

# Given windows' numbers and their tokens, returns the original's outputs.
Teacher = Callable[[Sequence[int], Tensor], list[Tensor]]
EARLIER_RATE = 1e-3  # for a checkpoint of a release that made no trials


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
        self._gains = list(gains)
        groups, lr_keys = [(0.0, gains)], "distill.rate"  # `begin` sets that rate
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
            "rate": self._rate,
            "kept": "distilled" if best.step else "packed",
        }

    @property
    def _rate(self) -> float:
        return self._settings.rate or self.state.rate or EARLIER_RATE

    def begin(self) -> None:
        super().begin()
        if self._settings.trial_steps and not self.state.steps_done:
            self.state.rate = choose_rate(TRIAL_RATES, self._trial, self._validations()[0].loss)
            logger.info("Distilling at the rate %g", self.state.rate)
        self._adam.learning_rates |= dict.fromkeys(self._gains, self._rate)

    def _trial(self, rate: float) -> float:
        """Return the held-out loss after the first few steps at this rate, and take them back."""
        steps, usual = self._settings.trial_steps, self._adam.learning_rates
        # Codes stay, since they have a rate of their own.
        self._adam.learning_rates = {name: rate * (name in self._gains) for name in usual}
        for step in range(steps):
            self._descend(step, min(1.0, (step + 1) / (steps // 4 + 1)))
        with torch.no_grad():
            loss = self.held_out_loss()
        logger.info("Held-out loss after %d trial steps at the rate %g: %.6g", steps, rate, loss)
        self._return_to_best()
        self._adam.reset()
        self._adam.learning_rates = usual
        return loss

    def _descend(self, step: int, fraction: float) -> Tensor:
        loss = super()._descend(step, fraction)
        if not self._is_settled:  # the first step has shown how much memory a step takes
            self._is_settled = True
            room = self._student.settle(unused_bytes(self._student.device))
            if isinstance(self._data.teacher, LiveTeacher):
                self._data.teacher.chain.settle(room)
        return loss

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
