"""The innermost loops of rounding, compiled by numba. They are to a CPU what Triton's are to a GPU.

Every innermost loop runs along the rows of a matrix, which are independent, so LLVM vectorizes it
without reordering any sum. Importing this module compiles it, in about three seconds. numba's cache
is left off, since it is made of pickles.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32, int8, int32
from numpy.typing import NDArray

Floats = NDArray[float32]
LEVELS = 16  # of an uneven grid. Loops of a fixed length are unrolled
VECTOR = 8  # the longest of any codebook. Shorter ones are padded
TILE = 256  # rows whose search stays in the first cache
FARTHEST = float32(1e6)  # keeps squared distances finite


def _kernel(arguments: str) -> Callable[[Callable[..., None]], Any]:
    """Compile for these types, in which `::1` marks a contiguous array."""
    return numba.njit(f"void({arguments})", error_model="numpy", fastmath={"contract"})


@numba.njit(inline="always")
def _clamp(value: float32, low: float32, high: float32) -> float32:
    """NaN becomes `low`, so that no index can go astray."""
    value = value if value > low else low
    return value if value < high else high


@numba.njit(inline="always")
def _nearest_level(value: float32, levels: Floats) -> float32:
    nearest = levels[0]
    for index in range(1, LEVELS):
        level = levels[index]
        nearest = level if value >= (levels[index - 1] + level) * float32(0.5) else nearest
    return nearest


@_kernel("i8[:, ::1], f4[:, :, ::1], f4[:, :], f4[:, :, ::1], f4[:, :, ::1], f4[::1], b1")
def best_trials(
    best: NDArray[np.int64],
    values: Floats,
    importance: Floats,
    steps: Floats,
    offsets: Floats,
    levels: Floats,
    is_uniform: bool,
) -> None:
    """Fill `best` as `Grid.best_trials` does. `offsets` may have no trials."""
    sets, size, rows = values.shape
    low, high = levels[0], levels[-1]
    least, errors = np.empty(rows, float32), np.empty(rows, float32)
    factors, shifts = np.empty(rows, float32), np.zeros(rows, float32)
    for s in range(sets):
        for trial in range(steps.shape[1]):
            for r in range(rows):
                errors[r], factors[r] = 0, float32(1) / steps[s, trial, r]
            if offsets.shape[1]:
                for r in range(rows):
                    shifts[r] = offsets[s, trial, r]
            for column in range(size):
                weight = importance[s, column]
                if is_uniform:
                    for r in range(rows):
                        value = (values[s, column, r] - shifts[r]) * factors[r]
                        miss = value - np.rint(_clamp(value, low, high))
                        errors[r] += weight * miss * miss
                else:
                    for r in range(rows):
                        value = (values[s, column, r] - shifts[r]) * factors[r]
                        miss = value - _nearest_level(value, levels)
                        errors[r] += weight * miss * miss
            for r in range(rows):
                error = errors[r] * steps[s, trial, r] * steps[s, trial, r]
                if trial == 0 or error < least[r]:
                    least[r], best[s, r] = error, trial


@_kernel("f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], f4[:, :, :], f4[::1], b1")
def round_columns(
    columns: Floats,
    errors: Floats,
    scales: Floats,
    feedback: Floats,
    levels: Floats,
    is_uniform: bool,
) -> None:
    """Round `[matrices, columns, rows]` in turn, and leave their unrounded values in their place.

    `scales` has a line for each column, or one for all.
    """
    matrices, count, rows = columns.shape
    low, high = levels[0], levels[-1]
    for m in range(matrices):
        for index in range(count):
            column, scale = columns[m, index], scales[m, index % scales.shape[1]]
            for earlier in range(index):
                fraction = feedback[m, index, earlier]
                for r in range(rows):
                    column[r] -= fraction * errors[m, earlier, r]
            if is_uniform:
                for r in range(rows):
                    code = np.rint(_clamp(column[r] / scale[r], low, high))
                    errors[m, index, r] = column[r] - code * scale[r]
            else:
                for r in range(rows):
                    code = _nearest_level(column[r] / scale[r], levels)
                    errors[m, index, r] = column[r] - code * scale[r]
            for r in range(rows):
                column[r] /= scale[r]


@numba.njit(inline="always")
def _code(words: NDArray[int32], index: int, row: int) -> float32:
    """Return one of the eight codes that a row's two words hold, a byte each."""
    return float32(int8(words[index // 4, row] >> 8 * (index % 4)))


@_kernel(
    "i1[:, :, ::1], f4[:, ::1], f4[:, :, ::1], f4[:, :, :], i4[:, :, ::1], f4[::1], i8, b1, b1"
)
def search_codebook(
    codes: NDArray[int8],
    costs: Floats,
    vectors: Floats,
    metric: Floats,
    lists: NDArray[int32],
    centres: Floats,
    depth: int,
    has_signs: bool,
    even_signs: bool,
) -> None:
    """Fill in the best of the first `depth` entries that `NearEntries` lists for each vector.

    `vectors` is `[sets, size, rows]`, and each set has a lower triangular `metric`.
    """
    sets, size, rows = vectors.shape
    words = lists.shape[2]  # in an entry
    first_centre, last_cell = centres[0], float32(len(centres) - 1)
    cells_per_unit = last_cell / (centres[-1] - first_centre)
    factor, weights = np.zeros((VECTOR, VECTOR), float32), np.zeros(VECTOR, float32)
    targets, signs = np.zeros((VECTOR, TILE), float32), np.ones((VECTOR, TILE), float32)
    cells, is_odd = np.empty((2, TILE), int32), np.empty(TILE, int32)
    trial, best = np.zeros((2, TILE), int32), np.zeros((2, TILE), int32)
    flip, best_flip = np.full(TILE, -1, int32), np.zeros(TILE, int32)
    misses, least = np.empty((VECTOR, TILE), float32), np.empty(TILE, float32)
    for s in range(sets):
        for j in range(size):
            weights[j] = 0
            for i in range(j, size):
                factor[i, j] = metric[s, i, j]
                weights[j] += factor[i, j] * factor[i, j]
        for start in range(0, rows, TILE):
            count = min(TILE, rows - start)
            for r in range(count):
                cells[0, r], cells[1, r], is_odd[r], least[r] = 0, 0, 0, np.inf
            for j in range(size):
                line, part = vectors[s, j, start:], j // (4 * words)
                for r in range(count):
                    value = _clamp(line[r], -FARTHEST, FARTHEST)
                    is_negative = has_signs & (value < 0)
                    targets[j, r], signs[j, r] = value, float32(-1) if is_negative else float32(1)
                    is_odd[r] ^= is_negative
                    place = (value * signs[j, r] - first_centre) * cells_per_unit
                    cell = int32(np.rint(_clamp(place, float32(0), last_cell)))
                    cells[part, r] = cells[part, r] * len(centres) + cell

            # Of two entries in a vector, one is varied while the other stays at its best so far.
            for r in range(count):
                trial[1, r] = lists[np.uint32(cells[1, r]), 0, 0]
            for part in range(size // (4 * words)):
                for rank in range(part, depth):
                    for word in range(words):
                        for r in range(count):
                            trial[part + word, r] = lists[np.uint32(cells[part, r]), rank, word]
                    if even_signs:  # an odd number of minuses takes the cheapest flip
                        for r in range(count):
                            cheapest, which = float32(np.inf), int32(0)
                            for j in range(VECTOR):
                                price = weights[j] * abs(targets[j, r]) * _code(trial, j, r)
                                which = int32(j) if price < cheapest else which
                                cheapest = price if price < cheapest else cheapest
                            flip[r] = which if is_odd[r] else int32(-1)
                    for r in range(count):
                        cost = float32(0)
                        for i in range(VECTOR):
                            sign = -signs[i, r] if flip[r] == i else signs[i, r]
                            misses[i, r] = sign * _code(trial, i, r) - targets[i, r]
                        for i in range(VECTOR):
                            error = float32(0)
                            for j in range(VECTOR):
                                if j <= i:
                                    error += factor[i, j] * misses[j, r]
                            cost += error * error
                        if not cost >= least[r]:
                            least[r], best_flip[r] = cost, flip[r]
                            best[0, r], best[1, r] = trial[0, r], trial[1, r]
                for r in range(count):
                    trial[0, r] = best[0, r]

            found = costs[s, start:]
            for r in range(count):
                found[r] = least[r]
            for j in range(size):
                chosen = codes[s, j, start:]
                for r in range(count):
                    sign = -signs[j, r] if best_flip[r] == j else signs[j, r]
                    chosen[r] = int8(sign * _code(best, j, r))
