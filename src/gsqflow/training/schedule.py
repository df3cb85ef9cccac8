"""What changes from one training step to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.seeds import derive_seed
from gsqflow.training.process_group import ProcessGroup

FINAL_RATE_SHARE = 0.1
# From the share of the steps that is done, to how much of the way down is still to go.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda _: 1.0,
}


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    norm_rate: float
    kappa: tuple[float, float]
    tau: tuple[float, float]
    sequences: int  # to train on
    seed: int
    draws: int = 1  # of noise in a step, each for an equal part of the batch
    decay: str = "cosine"
    warmup: int = 0
    clip: float | None = None

    @property
    def draw_batch(self) -> int:
        return self.batch // self.draws

    def at(self, step: int) -> tuple[float, float, float]:
        """Return kappa, tau and the share of the full rates."""
        done = step / max(1, self.steps - 1)
        kappa, tau = (start + (end - start) * done for start, end in (self.kappa, self.tau))
        if step < self.warmup:
            return kappa, tau, (step + 1) / (self.warmup + 1)
        left = DECAYS[self.decay]((step - self.warmup) / max(1, self.steps - 1 - self.warmup))
        return kappa, tau, FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * left

    def batches(self, process_group: ProcessGroup) -> list[list[int]]:
        """Return this process's sequences for each draw of each step."""
        own, draws = process_group.share(self.draw_batch), range(self.steps * self.draws)
        whole = (batch_at(draw, self.draw_batch, self.sequences, self.seed) for draw in draws)
        return [batch[own.start : own.stop] for batch in whole]


def batch_at(step: int, batch: int, sequences: int, seed: int) -> list[int]:
    """Return a step's sequences. Each epoch is a fresh shuffle, found from the step alone."""
    first_epoch, offset = divmod(step * batch, sequences)
    epochs = range(first_epoch, first_epoch + math.ceil((offset + batch) / sequences))
    orders = [
        np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(sequences)
        for epoch in epochs
    ]
    return np.concatenate(orders)[offset : offset + batch].tolist()


class Step:
    """The current step's settings, as numbers and in tensors that stay where they are.

    The tensors are filled from tables on the device, so a step needs no copy from the host, and
    one that was recorded as a CUDA graph can be replayed as any other.
    """

    def __init__(
        self, schedule: Schedule, process_group: ProcessGroup, device: torch.device
    ) -> None:
        self._schedule, self._device = schedule, device
        self.batches = schedule.batches(process_group)
        draws = range(len(self.batches))
        self._seeds = [derive_seed(schedule.seed, "noise", draw) for draw in draws]
        self._tables = (
            torch.tensor([schedule.at(draw // schedule.draws) for draw in draws], device=device),
            torch.tensor(self._seeds, device=device).unsqueeze(1),
            torch.tensor(self.batches, dtype=torch.long, device=device),
        )
        self.values, self.seed, self.batch_on_device = (table[0].clone() for table in self._tables)
        self.move_to(0)

    def move_to(self, step: int, draw: int = 0) -> None:
        self.kappa, self.tau, self.rate_share = self._schedule.at(step)
        number = step * self._schedule.draws + draw
        self.batch = self.batches[number]
        self.noise = GumbelNoise(self._seeds[number], self._device)
        tensors = self.values, self.seed, self.batch_on_device
        for tensor, table in zip(tensors, self._tables, strict=True):
            tensor.copy_(table[number])
