"""The order of the windows, and the learning rates from step to step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gsqflow.config.recipe import Gumbel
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
    gumbel: Gumbel
    sequences: int  # to train on
    seed: int

    @property
    def draw_batch(self) -> int:
        """The sequences of one draw, which is an equal part of the batch with fresh noise."""
        return self.gumbel.batch // self.gumbel.draws

    @property
    def pool(self) -> int | None:
        """The sequences from which batches are drawn at any one time, unless that is all."""
        return pool_size(self.gumbel.pool, self.gumbel.steps * self.gumbel.batch, self.sequences)

    def lr_fraction(self, step: int) -> float:
        """Return the fraction of the full learning rates."""
        steps, warmup = self.gumbel.steps, self.gumbel.warmup
        if step < warmup:
            return (step + 1) / (warmup + 1)
        left = DECAYS[self.gumbel.decay]((step - warmup) / max(1, steps - 1 - warmup))
        return FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * left

    def batches(self, process_group: ProcessGroup) -> list[list[int]]:
        """Return this process's sequences for each draw of each step."""
        size, draws = self.draw_batch, self.gumbel.steps * self.gumbel.draws
        if pool := self.pool:
            order = pooled_order(draws * size, pool, self.sequences, self.seed)
            # In order, so that a window mostly stays with the process that holds it.
            whole = np.sort(order.reshape(-1, size)).tolist()
        else:
            whole = [batch_at(draw, size, self.sequences, self.seed) for draw in range(draws)]
        local = process_group.share(size)
        return [batch[local.start : local.stop] for batch in whole]


def pooled_order(uses: int, pool: int, sequences: int, seed: int) -> np.ndarray:
    """Return sweeps through a pool, each in a fresh shuffle. After each, the oldest leave."""
    generator = np.random.default_rng(derive_seed(seed, "pool"))
    queue = np.tile(generator.permutation(sequences), POOL_VISITS)
    starts = np.linspace(0, len(queue) - pool, math.ceil(uses / pool)).round().astype(int)
    return np.concatenate([generator.permutation(queue[n : n + pool]) for n in starts])[:uses]


def batch_at(step: int, batch: int, sequences: int, seed: int) -> list[int]:
    """Return a step's sequences. Each epoch is a fresh shuffle, found from the step alone."""
    places = (divmod(place, sequences) for place in range(step * batch, (step + 1) * batch))
    return [int(_shuffle(epoch, sequences, seed)[offset]) for epoch, offset in places]


@lru_cache(maxsize=1)
def _shuffle(epoch: int, sequences: int, seed: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(sequences)
