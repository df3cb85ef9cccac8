"""The steps of distillation, which are the same alone, under torchrun and under Ray."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.config.distill import Distill
from gsqflow.device import block_precision, unused_bytes
from gsqflow.methods.distill.codes import Draw
from gsqflow.methods.distill.layers import Chain
from gsqflow.methods.distill.loss import DistillationLoss
from gsqflow.methods.gsq.step import GumbelSchedule
from gsqflow.models.states import States
from gsqflow.process_group import ProcessGroup
from gsqflow.seeds import derive_seed
from gsqflow.training.adam import Adam
from gsqflow.training.objectives.base import micro_batches
from gsqflow.training.schedule import batch_at
from gsqflow.training.whole_model import BestStep, Diverged, rate_share

logger = logging.getLogger("gsqflow.distill")

# Given windows' numbers and their tokens, returns the original's outputs.
Teacher = Callable[[Sequence[int], Tensor], list[Tensor]]


@dataclass(frozen=True)
class LiveTeacher:
    embed: Callable[[Tensor], States]
    chain: Chain
    all_layers: bool

    def __call__(self, _windows: Sequence[int], tokens: Tensor) -> list[Tensor]:
        states = self.embed(tokens)
        return self.chain(states.hidden, states.side, None, self.all_layers)


@dataclass(frozen=True)
class DistillationData:
    """The windows, which are read as they are needed, and what the original makes of them."""

    tokens: Callable[[Sequence[int]], Tensor]
    embed: Callable[[Tensor], States]
    teacher: Teacher
    held_out: range
    micro_batch: int


class Distiller:
    def __init__(
        self,
        student: Chain,
        loss: DistillationLoss,
        data: DistillationData,
        settings: Distill,
        schedule: GumbelSchedule,
        process_group: ProcessGroup,
    ) -> None:
        """`schedule` gives the order of the windows, the noise, and the rate of scales."""
        self._student, self._loss, self._data = student, loss, data
        self._settings, self._schedule, self._process_group = settings, schedule, process_group
        named = dict(student.named_parameters())
        rates = {".gains": schedule.norm_rate, ".latents": settings.code_rate}
        self._adam = Adam(
            [
                (rate, {n: p for n, p in named.items() if n.endswith(end)})
                for end, rate in rates.items()
            ]
        )
        self._best = BestStep(self._adam)
        self._device = student.device
        self._is_settled = student.device.type != "cuda"
        self.state = self._best.train_state(settings.steps, 1, self._device, process_group)

    @property
    def best(self) -> tuple[int, float]:
        """The step with the least held-out loss, and that loss. Step 0 is the packed model."""
        rows = self.state.validations
        step, loss = rows[rows[:, 1].nan_to_num(math.inf).argmin()].tolist()
        return int(step), loss

    def begin(self) -> None:
        if not len(self.state.validations):
            self.validate()

    def step(self) -> None:
        step, schedule = self.state.steps_done, self._schedule
        batch = batch_at(step, schedule.batch, schedule.sequences, schedule.seed)
        own = [batch[place] for place in self._process_group.share(len(batch))]
        draw = Draw(derive_seed(schedule.seed, "noise", step), *schedule.at(step)[:2])
        total = torch.zeros((), device=self._device)
        for part in micro_batches(len(own), self._data.micro_batch):
            # FSDP takes the mean of the processes' gradients.
            loss = self._mean_loss(own[part], draw) * len(own[part]) / len(own)
            loss.backward()
            total += loss.detach()
        self._adam.step(rate_share(self._settings, step), self._settings.clip)
        self.state.finish_step(self._process_group.sum(total) / self._process_group.size)
        if not self._is_settled:  # the first step has shown how much memory a step takes
            room, self._is_settled = self._student.settle(unused_bytes(self._device)), True
            if isinstance(self._data.teacher, LiveTeacher):
                self._data.teacher.chain.settle(room)

    @torch.no_grad()
    def validate(self) -> None:
        """Note the held-out loss for each token, of the model as it would be stored."""
        windows, process_group = self._data.held_out, self._process_group
        total = torch.zeros((), dtype=torch.float64)
        # All processes take part in each pass, so one that has no window left repeats another.
        for first in range(0, len(windows), process_group.size):
            place = first + process_group.rank
            loss = self._mean_loss([windows[place % len(windows)]], None)
            total += float(loss) if place < len(windows) else 0.0
        held_out = float(process_group.sum(total)) / len(windows)
        self.state.add_validation(held_out)
        logger.info("Held-out loss after %d steps: %.6g", self.state.steps_done, held_out)
        if not math.isfinite(held_out):
            raise Diverged
        if self.best[0] == self.state.steps_done:
            self._best.keep()

    def return_to_best(self) -> None:
        self._best.restore()

    def _mean_loss(self, windows: Sequence[int], draw: Draw | None) -> Tensor:
        tokens = self._data.tokens(windows)
        with block_precision(self._device):
            with torch.no_grad():
                states = self._data.embed(tokens)
                targets = self._data.teacher(windows, tokens)
            all_layers = bool(self._settings.losses.hidden)
            outputs = self._student(states.hidden, states.side, draw, all_layers)
            return self._loss(outputs, targets, tokens)
