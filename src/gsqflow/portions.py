"""How much a job takes on at once. Planning goes by these too, so there is no torch here.

They follow from the kind of device, and never from what is free at the moment: the batching
decides the rounding, and so the bytes.
"""

import math
from dataclasses import dataclass

PEAK_OVER_SAVED = 1.25  # for the gradients that exist beside a training pass's saved activations
POOL_VISITS = 2  # how often each window enters a layer's pool
BAND_MULTIPLE, TOKENS_PER_COLUMN = 256, 2  # of the bands of columns in `measure`
PROBED_TOKENS = 1 << 15  # at once, as every layer's inputs wait on disk for the way back
OUTPUT_BAND = 256  # the most adjacent rows of a linear that make up for each other
SOLVING_RESERVE = 32  # bytes that paused passes leave for each entry of a Hessian and a matrix
USABLE_SHARE = 0.9  # of a GPU's memory; CUDA itself and the allocator's gaps take the rest


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """The sizes that suit a kind of device. A CPU's fit its caches, and a GPU's save launches."""

    tokens_per_pass: int  # through one block
    whole_model_tokens: int  # in a training pass through the whole model
    distilled_logits: int  # computed at once in a distillation
    head_positions: int  # that go through the head together, in `measure` and the last layer
    table_weights: int  # of an embedding or a head, solved at once
    hessian_entries: int  # of experts' Hessians, solved at once
    weights_per_chunk: int  # of elementwise work
    batches_ahead: int  # that threads read while a step runs


PROFILES = {
    "cpu": DeviceProfile(
        tokens_per_pass=1024,
        whole_model_tokens=256,
        distilled_logits=1 << 24,
        head_positions=256,
        table_weights=1 << 22,
        hessian_entries=1 << 23,
        weights_per_chunk=1 << 17,
        batches_ahead=0,  # the step itself needs the cores
    ),
    "cuda": DeviceProfile(
        tokens_per_pass=8192,
        whole_model_tokens=2048,
        distilled_logits=1 << 27,
        head_positions=1024,
        table_weights=1 << 26,
        hessian_entries=1 << 28,
        weights_per_chunk=1 << 24,
        batches_ahead=4,  # one thread reads about 5 GB/s from the page cache
    ),
}


@dataclass(frozen=True)
class Portions:
    """Bytes for each purpose."""

    training_pass: int  # its activations
    round: int  # of hidden states, for which the blocks or the experts are read once
    cache: int  # of keys and values, while text is generated

    @classmethod
    def of_gpu(cls, memory: int) -> "Portions":
        return cls(min(12 << 30, memory // 8), memory // 6, min(8 << 30, memory // 6))

    def probed_windows(self, length: int, width: int) -> int:
        """Return how many windows go through the model and back together."""
        return max(1, min(PROBED_TOKENS, self.round // (4 * width)) // length)


# A CPU's passes go by tokens, and it has the page cache for what is read again.
CPU_PORTIONS = Portions(training_pass=0, round=1 << 29, cache=1700 << 20)


def usual_micro_batch(device: str, length: int) -> int:
    """Return the windows of a training pass through the whole model."""
    return max(1, PROFILES[device].whole_model_tokens // length)


def pool_size(pool: int | None, uses: int, sequences: int) -> int | None:
    """Return the size of the pool, or None where a full shuffle would read no more than it."""
    return pool if pool and pool < sequences and uses > POOL_VISITS * sequences else None


def column_bands(width: int, tokens: int) -> list[int]:
    """Return the widths of the bands of columns within which `measure` passes errors on.

    The Hessian of a wider band would mostly be these tokens' noise, at a cubic cost.
    """
    count = math.ceil(width / max(BAND_MULTIPLE, tokens // TOKENS_PER_COLUMN))
    size = BAND_MULTIPLE * math.ceil(width / count / BAND_MULTIPLE)
    return [min(size, width - start) for start in range(0, width, size)]
