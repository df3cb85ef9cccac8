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
LARGE_TABLE = 1 << 26  # the weights of an embedding or a head from which a GPU is spared it
COMMON_TOKENS = 1 << 14  # over which the last layer's loss is taken
ROUNDED_BYTES = 5 / 8  # for each weight of that copy of a model which writes its text
SMALL_CARD = 20 * 10**9
USABLE_SHARE = 0.9  # of a GPU's memory; CUDA itself and the allocator's gaps take the rest


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """The sizes that suit a kind of device. A CPU's fit its caches, and a GPU's save launches."""

    whole_model_tokens: int  # in a training pass through the whole model
    distilled_logits: int  # computed at once in a distillation
    head_positions: int  # that go through the head together, in `measure` and the last layer
    table_weights: int  # of an embedding or a head, solved at once
    hessian_entries: int  # of experts' Hessians, solved at once
    weights_per_chunk: int  # of elementwise work
    batches_ahead: int  # that threads read while a step runs


PROFILES = {
    "cpu": DeviceProfile(
        whole_model_tokens=256,
        distilled_logits=1 << 24,
        head_positions=256,
        table_weights=1 << 22,
        hessian_entries=1 << 23,
        weights_per_chunk=1 << 17,
        batches_ahead=0,  # the step itself needs the cores
    ),
    "cuda": DeviceProfile(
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
    """Those that go by a GPU's memory."""

    pass_tokens: int  # that go through a block together
    solved_weights: int  # that GPTQ takes in one loop over their columns
    training_pass: int  # bytes of its activations
    round: int  # bytes of hidden states, for which the blocks or the experts are read once
    cache: int  # bytes of keys and values, while text is generated
    parks_inputs: bool = False  # each layer's, on the host, until a distillation's backward pass

    @classmethod
    def of_gpu(cls, memory: int) -> "Portions":
        return cls(
            pass_tokens=4096 if memory < SMALL_CARD else 8192,
            solved_weights=memory // 160,
            training_pass=min(12 << 30, memory // 8),
            round=memory // 6,
            cache=min(8 << 30, memory // 6),
            parks_inputs=memory < SMALL_CARD,
        )

    def windows_per_pass(self, length: int) -> int:
        return max(1, self.pass_tokens // length)

    def probed_windows(self, length: int, width: int) -> int:
        """Return how many windows go through the model and back together."""
        return max(1, min(PROBED_TOKENS, self.round // (4 * width)) // length)


# A CPU's passes go by tokens, and it has the page cache for what is read again.
CPU_PORTIONS = Portions(
    pass_tokens=1024, solved_weights=1 << 27, training_pass=0, round=1 << 29, cache=1700 << 20
)


def outgrows(weights: int, gpu_memory: int) -> bool:
    """Whether a model in 16 bits leaves a GPU no room to write text."""
    return 2 * weights > USABLE_SHARE * gpu_memory - Portions.of_gpu(gpu_memory).cache


def writes_rounded(weights: int, gpu_memory: int, host_memory: int | None) -> bool:
    """Whether a 4-bit copy of the model writes its text, as one that the machine can hold."""
    copy_fits = host_memory is None or ROUNDED_BYTES * weights <= (gpu_memory + host_memory) / 2
    return outgrows(weights, gpu_memory) and copy_fits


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
