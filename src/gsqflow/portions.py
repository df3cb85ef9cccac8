"""How much a job takes on at once. Planning goes by these too, so there is no torch here.

They follow from the kind of device, and never from what is free at the moment: the batching
decides the rounding, and so the bytes.
"""

from dataclasses import dataclass

TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}
WHOLE_MODEL_TOKENS = {"cpu": 256, "cuda": 2048}  # in a training pass through the whole model
LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}
TABLE_WEIGHTS = {"cpu": 1 << 22, "cuda": 1 << 26}  # of an embedding or a head that is being solved
PEAK_OVER_SAVED = 1.25  # for the gradients that exist beside a training pass's saved activations
POOL_VISITS = 2  # how often each window enters a layer's pool
USABLE_SHARE = 0.9  # of a GPU's memory; CUDA itself and the allocator's gaps take the rest


@dataclass(frozen=True)
class Portions:
    """Bytes for each purpose."""

    training_pass: int  # its activations
    round: int  # of hidden states, for which the blocks or the experts are read once
    cache: int  # of keys and values, while text is generated

    @classmethod
    def of_gpu(cls, memory: int) -> "Portions":
        return cls(min(12 << 30, memory // 8), memory // 6, min(8 << 30, memory // 6))


# A CPU's passes go by tokens, and it has the page cache for what is read again.
CPU_PORTIONS = Portions(training_pass=0, round=1 << 29, cache=1700 << 20)


def usual_micro_batch(device: str, length: int) -> int:
    """Return the windows of a training pass through the whole model."""
    return max(1, WHOLE_MODEL_TOKENS[device] // length)


def pool_size(pool: int | None, uses: int, sequences: int) -> int | None:
    """Return the size of the pool, or None where a full shuffle would read no more than it."""
    return pool if pool and pool < sequences and uses > POOL_VISITS * sequences else None
