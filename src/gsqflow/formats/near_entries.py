"""The entries of a codebook that lie near each cell of space, so that a CPU need not try all."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

LISTED = 32  # entries for each cell
CELLS_PER_WEIGHT = {4: 8, 8: 3}  # by the weights in an entry; about a cell for each of its levels


class NearEntries:
    def __init__(self, entries: NDArray[np.int8]) -> None:
        count, size = entries.shape
        # A weight falls into the cell whose centre is the nearest.
        self.centres = np.linspace(entries.min(), entries.max(), CELLS_PER_WEIGHT[size], dtype="f4")
        # Whole distances with the entry's number in their lowest digit sort quickly, and never tie.
        misses = self.centres[:, None] - entries.T[:, None]
        squares = (16 * misses**2).astype(np.int32) * count  # [weights, centres, entries]
        first, second = (reduce(_all_sums, half) for half in np.split(squares, 2))
        second += np.arange(count, dtype=np.int32)
        nearest = [np.partition(each + second, LISTED)[:, :LISTED].copy() for each in first]
        numbers = np.sort(np.concatenate(nearest)) % count
        # `[cells, LISTED, words]`, the nearest first, with an entry's bytes as 32-bit words.
        self.lists = np.ascontiguousarray(entries).view("<i4").take(numbers, 0)


def _all_sums(left: NDArray[np.int32], right: NDArray[np.int32]) -> NDArray[np.int32]:
    return (left[:, None] + right).reshape(-1, left.shape[-1])
