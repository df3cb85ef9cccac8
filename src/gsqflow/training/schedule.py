"""The order of the windows, and the learning rates from step to step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gsqflow.portions import POOL_VISITS, pool_size
from gsqflow.process_group import ProcessGroup
from gsqflow.seeds import derive_seed

FINAL_LR_FRACTION = 0.1
# From the fraction of the steps that is done, to how much of the way down is still to go.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda _: 1.0,
}


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    norm_lr: float  # the learning rate of norm weights
    sequences: int  # to train on
    seed: int
    draws: int = 1  # equal parts of the batch, each with fresh noise
    decay: str = "cosine"
    warmup: int = 0
    clip: float | None = None
    pool: int | None = None  # the sequences from which batches are drawn at any one time

    @property
    def draw_batch(self) -> int:
        return self.batch // self.draws

    def lr_fraction(self, step: int) -> float:
        """Return the fraction of the full learning rates."""
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        left = DECAYS[self.decay]((step - self.warmup) / max(1, self.steps - 1 - self.warmup))
        return FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * left

    def batches(self, process_group: ProcessGroup) -> list[list[int]]:
        """Return this process's sequences for each draw of each step."""
        local, draws = process_group.share(self.draw_batch), range(self.steps * self.draws)
        if pool := self.used_pool:
            order = pooled_order(self.steps * self.batch, pool, self.sequences, self.seed)
            # In order, so that a window mostly stays with the process that holds it.
            whole = np.sort(order.reshape(-1, self.draw_batch)).tolist()
        else:
            whole = [batch_at(draw, self.draw_batch, self.sequences, self.seed) for draw in draws]
        return [batch[local.start : local.stop] for batch in whole]

    @property
    def used_pool(self) -> int | None:
        return pool_size(self.pool, self.steps * self.batch, self.sequences)


def pooled_order(uses: int, pool: int, sequences: int, seed: int) -> np.ndarray:
    """Return sweeps through a pool, each in a fresh shuffle. After each, the oldest leave."""
    generator = np.random.default_rng(derive_seed(seed, "pool"))
    queue = np.tile(generator.permutation(sequences), POOL_VISITS)
    starts = np.linspace(0, len(queue) - pool, math.ceil(uses / pool)).round().astype(int)
    return np.concatenate([generator.permutation(queue[n : n + pool]) for n in starts])[:uses]


def batch_at(step: int, batch: int, sequences: int, seed: int) -> list[int]:
    """Return a step's sequences. Each epoch is a fresh shuffle, found from the step alone."""
    first_epoch, offset = divmod(step * batch, sequences)
    epochs = range(first_epoch, first_epoch + math.ceil((offset + batch) / sequences))
    orders = [
        np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(sequences)
        for epoch in epochs
    ]
    return np.concatenate(orders)[offset : offset + batch].tolist()
