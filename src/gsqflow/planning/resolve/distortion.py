"""What a size would cost a model of some shape, before anything is measured.

This only ranks the shapes of one model. A weight's error falls by a factor of four with each bit,
and the bytes go where they remove the most error, as they will in `allocate`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# Matrices matter more or less, so a third of each counts with each of these factors.
SENSITIVITIES = (1 / 3, 1, 3)


@dataclass(frozen=True)
class Matrices:
    """Weights that are stored alike."""

    weights: float  # of the user's own model, as far as a token meets them
    options: tuple[tuple[int, float], ...]  # their bytes, and the bits that each weight keeps


def least_distortion(matrices: Iterable[Matrices], spare_bytes: int) -> float:
    """Return the least summed error, given the bytes beyond the smallest options."""
    total, upgrades = 0.0, []
    for each, count in Counter(matrices).items():
        errors = sorted((size, each.weights * 4.0**-bits) for size, bits in each.options)
        share = count / len(SENSITIVITIES)
        for factor in SENSITIVITIES:
            total += share * factor * errors[0][1]
            upgrades += [(factor * gain, share * size) for gain, size in _upgrades(errors)]
    left = float(spare_bytes)
    for gain, size in sorted(upgrades, reverse=True):
        total, left = total - gain * min(size, left), max(0, left - size)
    return total


def _upgrades(errors: list[tuple[int, float]]) -> Iterator[tuple[float, int]]:
    """Yield the error that a byte removes, and the bytes, for each step along the convex hull."""
    size, error = errors[0]
    while steps := [((error - e) / (s - size), s, e) for s, e in errors if s > size and e < error]:
        gain, larger, error = max(steps)
        yield gain, larger - size
        size = larger
