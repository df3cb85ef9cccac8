"""The distillation loop, which is the same alone, under torchrun and under Ray."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.config.distill import Distill
from gsqflow.device import block_precision
from gsqflow.methods.distill.layers import Chain, whole
from gsqflow.methods.distill.loss import DistillationLoss
from gsqflow.methods.distill.schedule import rate_share
from gsqflow.methods.distill.weights import Draw
from gsqflow.methods.gsq.trainer import micro_batches
from gsqflow.models.states import States
from gsqflow.seeds import derive_seed
from gsqflow.training.adam import Adam
from gsqflow.training.process_group import ProcessGroup
from gsqflow.training.schedule import Schedule, batch_at

logger = logging.getLogger("gsqflow.distill")

# Given windows' numbers and their embeddings, returns the original's outputs.
Teacher = Callable[[Sequence[int], States], list[Tensor]]


class Diverged(Exception):
    """The held-out loss isn't finite, so no further step could help."""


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
        schedule: Schedule,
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
        self._best = {name: each.detach().clone() for name, each in self._adam.parameters.items()}
        self._device = next(iter(named.values())).device
        self.losses = torch.zeros(settings.steps, device=self._device)
        self.validations = torch.zeros(0, 2, dtype=torch.float64)  # a step's number and its loss
        self.steps_done = 0

    @property
    def best(self) -> tuple[int, float]:
        """The step with the least held-out loss, and that loss. Step 0 is the packed model."""
        step, loss = self.validations[self.validations[:, 1].nan_to_num(math.inf).argmin()].tolist()
        return int(step), loss

    def step(self) -> None:
        if not len(self.validations):
            self.validate()
        step, schedule = self.steps_done, self._schedule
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
        self.losses[step] = self._process_group.sum(total) / self._process_group.size
        self.steps_done += 1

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
        row = [self.steps_done, float(process_group.sum(total)) / len(windows)]
        self.validations = torch.cat([self.validations, self.validations.new_tensor([row])])
        logger.info("Held-out loss after %d steps: %.6g", *row)
        if not math.isfinite(row[1]):
            raise Diverged
        if self.best[0] == self.steps_done:
            for name, parameter in self._adam.parameters.items():
                self._best[name].copy_(parameter)

    @torch.no_grad()
    def return_to_best(self) -> None:
        for name, parameter in self._adam.parameters.items():
            parameter.copy_(self._best[name])

    @torch.no_grad()
    def state(self) -> dict[str, Tensor]:
        """Return the last and the best state to the leader. The whole team must call this."""
        state = {"steps_done": torch.tensor(self.steps_done), "validations": self.validations}
        for name, tensor in self._tensors().items():
            gathered = whole(tensor.detach())
            if self._process_group.is_rank_zero and gathered is not None:
                state[name] = gathered.cpu()
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            if hasattr(tensor, "to_local"):
                own = self._process_group.share(len(tensor))
                tensor.to_local().copy_(state[name][own.start : own.stop])
            else:
                tensor.copy_(state[name])
        self.validations, self.steps_done = state["validations"], int(state["steps_done"])

    def _tensors(self) -> dict[str, Tensor]:
        best = {f"{name}.best": tensor for name, tensor in self._best.items()}
        return self._adam.tensors() | best | {"losses": self.losses}

    def _mean_loss(self, windows: Sequence[int], draw: Draw | None) -> Tensor:
        tokens = self._data.tokens(windows)
        with block_precision(self._device):
            with torch.no_grad():
                states = self._data.embed(tokens)
                targets = self._data.teacher(windows, states)
            all_layers = bool(self._settings.losses.hidden)
            outputs = self._student(states.hidden, states.side, draw, all_layers)
            return self._loss(outputs, targets, tokens)
