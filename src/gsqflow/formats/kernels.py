"""Triton kernels for rounding. They are to a GPU what those in cpu_kernels.py are to a CPU.

The search in a codebook never stores the distances to all entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TARGETS_PER_PROGRAM, VECTORS_PER_PROGRAM, WEIGHTS_PER_PROGRAM = 128, 16, 2048


@triton.jit
def nearest(values, levels, LOW: tl.constexpr, HIGH: tl.constexpr, LEVELS: tl.constexpr):
    """Round to the integers from LOW to HIGH, or with a number of LEVELS to those."""
    if LEVELS:
        found = tl.zeros_like(values) + LOW
        for index in tl.static_range(1, LEVELS):
            level = tl.load(levels + index)
            found = tl.where(values >= (tl.load(levels + index - 1) + level) * 0.5, level, found)
        return found
    else:
        # Adding 1.5 * 2^23 leaves no bits for a fraction, so it rounds half to even, as torch does.
        return (tl.minimum(tl.maximum(values, LOW), HIGH) + 12582912.0) - 12582912.0


@triton.jit
def trials_kernel(
    best, values, importance, steps, offsets, rows, programs_per_set,
    levels, LOW: tl.constexpr, HIGH: tl.constexpr, LEVELS: tl.constexpr,
    TRIALS: tl.constexpr, OFFSETS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    set_index = tl.program_id(0).to(tl.int64) // programs_per_set
    row = tl.program_id(0) % programs_per_set * ROWS + tl.arange(0, ROWS)
    line, used = set_index * SIZE + tl.arange(0, SIZE)[:, None], row < rows
    tile = tl.load(values + line * rows + row[None, :], used[None, :], 0.0)
    weights = tl.load(importance + line)
    least, chosen = tl.full((ROWS,), float("inf"), tl.float32), tl.zeros((ROWS,), tl.int64)
    for trial in range(TRIALS):
        place = (set_index * TRIALS + trial) * rows + row
        step, scaled = tl.load(steps + place, used, 1.0), tile
        if OFFSETS:
            scaled = tile - tl.load(offsets + place, used, 0.0)[None, :]
        scaled = scaled / step[None, :]
        miss = scaled - nearest(scaled, levels, LOW, HIGH, LEVELS)
        error = tl.sum(weights * miss * miss, 0) * step * step
        chosen = tl.where(error < least, trial, chosen)
        least = tl.minimum(error, least)
    tl.store(best + set_index * rows + row, chosen, used)


@triton.jit
def _class_minima(
    targets, weights, entries, first_line, target, count,
    ENTRIES: tl.constexpr, SIZE: tl.constexpr, MAGNITUDES: tl.constexpr, NUMBERED: tl.constexpr,
    CLASSES: tl.constexpr, TARGETS: tl.constexpr,
):  # fmt: skip
    """Return the bits of the `[CLASSES, TARGETS]` least distances, for `[1, TARGETS]` numbers."""
    group = tl.arange(0, CLASSES)[:, None]
    least = tl.full((CLASSES, TARGETS), 0x7FFFFFFF, tl.int32)
    for first in range(0, ENTRIES, CLASSES):
        distance = tl.zeros((CLASSES, TARGETS), tl.float32)
        for column in tl.static_range(SIZE):
            line = first_line + column
            value = tl.load(targets + line * count + target, target < count, 0.0)
            if MAGNITUDES:
                value = tl.abs(value)
            miss = value - tl.load(entries + (first + group) * SIZE + column)
            distance += tl.load(weights + line) * miss * miss
        bits = distance.to(tl.int32, bitcast=True)
        if NUMBERED:
            bits = bits & -ENTRIES | first + group
        least = tl.minimum(least, bits)
    return least


@triton.jit
def minima_kernel(
    minima, targets, weights, entries, count, programs_per_set,
    ENTRIES: tl.constexpr, SIZE: tl.constexpr, NUMBERED: tl.constexpr,
    CLASSES: tl.constexpr, TARGETS: tl.constexpr,
):  # fmt: skip
    set_index = tl.program_id(0).to(tl.int64) // programs_per_set
    target = tl.program_id(0) % programs_per_set * TARGETS + tl.arange(0, TARGETS)[None, :]
    least = _class_minima(
        targets, weights, entries, set_index * SIZE, target, count,
        ENTRIES, SIZE, False, NUMBERED, CLASSES, TARGETS,
    )  # fmt: skip
    group = tl.arange(0, CLASSES)[:, None]
    tl.store(minima + (set_index * CLASSES + group) * count + target, least, target < count)


@triton.jit
def _cost(misses, metric, first_line, SIZE: tl.constexpr):
    """Return the squared length of the metric times each of `[classes, vectors, size]` misses."""
    column, cost = tl.arange(0, SIZE)[None, None, :], tl.zeros_like(tl.sum(misses, 2))
    for row in tl.static_range(SIZE):
        error = tl.sum(tl.load(metric + (first_line + row) * SIZE + column) * misses, 2)
        cost += error * error
    return cost


@triton.jit
def search_kernel(
    codes, costs, vectors, metric, weights, entries, count, programs_per_set,
    ENTRIES: tl.constexpr, PART: tl.constexpr, SIZE: tl.constexpr,
    SIGNED: tl.constexpr, EVEN: tl.constexpr, CLASSES: tl.constexpr, TARGETS: tl.constexpr,
):  # fmt: skip
    """Rank each class's nearest entry by the whole metric. Tiles are `[classes, vectors, size]`."""
    first_line = tl.program_id(0).to(tl.int64) // programs_per_set * SIZE
    target = tl.program_id(0) % programs_per_set * TARGETS + tl.arange(0, TARGETS)
    column = tl.arange(0, SIZE)[None, None, :]
    places, used = (first_line + column) * count + target[None, :, None], target < count
    values = tl.load(vectors + places, used[None, :, None], 0.0)
    signs = tl.full((1, TARGETS, SIZE), 1.0, tl.float32)
    if SIGNED:
        signs = tl.where(values < 0, -1.0, 1.0)

    bits = tl.zeros((CLASSES, TARGETS, SIZE), tl.int32)
    for part in tl.static_range(SIZE // PART):
        least = _class_minima(
            vectors, weights, entries, first_line + part * PART, target[None, :], count,
            ENTRIES, PART, SIGNED, True, CLASSES, TARGETS,
        )  # fmt: skip
        bits = tl.where(column // PART == part, least[:, :, None], bits)
    listed = tl.load(entries + (bits & (ENTRIES - 1)) * PART + column % PART)
    best = tl.load(entries + (tl.min(bits, 0)[None, :, :] & (ENTRIES - 1)) * PART + column % PART)

    # Of two entries in a vector, one is varied while the other stays at its best so far.
    for part in tl.static_range(SIZE // PART):
        trials = tl.where(column // PART == part, listed, best)
        signed = trials * signs
        cost = _cost(signed - values, metric, first_line, SIZE)
        if EVEN:  # an odd number of minuses takes the best of the three cheapest flips
            is_odd = tl.sum((values < 0).to(tl.int32), 2)[:, :, None] % 2 == 1
            prices = tl.load(weights + first_line + column) * tl.abs(values) * trials
            cost += float("inf")
            for _ in range(3):
                is_cheapest = column == tl.argmin(prices, 2)[:, :, None]
                prices = tl.where(is_cheapest, float("inf"), prices)
                flipped = tl.where(is_odd & is_cheapest, -trials, trials) * signs
                flipped_cost = _cost(flipped - values, metric, first_line, SIZE)
                signed = tl.where((flipped_cost < cost)[:, :, None], flipped, signed)
                cost = tl.minimum(cost, flipped_cost)
        wins = tl.arange(0, CLASSES)[:, None, None] == tl.argmin(cost, 0)[None, :, None]
        best = tl.sum(tl.where(wins, trials, 0.0), 0)[None, :, :]
        if part == SIZE // PART - 1:
            found = tl.sum(tl.where(wins, signed, 0.0), 0)[None, :, :]
            tl.store(codes + places, found.to(tl.int8), used[None, :, None])
            tl.store(costs + first_line // SIZE * count + target, tl.min(cost, 0), used)


def best_trials(
    rounding: tuple[Tensor, float, float, int],
    values: Tensor,
    importance: Tensor,
    steps: Tensor,
    offsets: Tensor | None,
) -> Tensor:
    """Return what `Grid.best_trials` does, for that grid's `rounding_on` the device."""
    sets, size, rows = values.shape
    best = torch.empty(sets, 1, rows, dtype=torch.long, device=values.device)
    per_program = max(1, WEIGHTS_PER_PROGRAM // size)
    programs = triton.cdiv(rows, per_program)
    given = values, importance, steps, steps if offsets is None else offsets
    trials_kernel[(sets * programs,)](
        best, *(tensor.contiguous() for tensor in given), rows, programs,
        *rounding, steps.shape[1], offsets is not None, size, per_program,
    )  # fmt: skip
    return best


def class_minima(
    targets: Tensor, weights: Tensor, entries: Tensor, numbered: bool, classes: int
) -> Tensor:
    """Return what `entry_search.class_minima` does."""
    sets, size, count = targets.shape
    minima = torch.empty(sets, classes, count, dtype=torch.int32, device=targets.device)
    programs = triton.cdiv(count, TARGETS_PER_PROGRAM)
    tensors = (tensor.contiguous() for tensor in (targets, weights, entries))
    minima_kernel[(sets * programs,)](
        minima, *tensors, count, programs,
        len(entries), size, numbered, classes, TARGETS_PER_PROGRAM,
    )  # fmt: skip
    return minima.view(torch.float32)


def search_codebook(
    vectors: Tensor,
    metric: Tensor,
    entries: Tensor,
    has_signs: bool,
    even_signs: bool,
    classes: int,
) -> tuple[Tensor, Tensor]:
    """Return the best codes for `[sets, size, n]` vectors, and their `[sets, n]` costs."""
    sets, size, count = vectors.shape
    codes = torch.empty(vectors.shape, dtype=torch.int8, device=vectors.device)
    costs, programs = vectors.new_empty(sets, count), triton.cdiv(count, VECTORS_PER_PROGRAM)
    tensors = (tensor.contiguous() for tensor in (vectors, metric, metric.square().sum(-2)))
    search_kernel[(sets * programs,)](
        codes, costs, *tensors, entries, count, programs,
        *entries.shape, size, has_signs, even_signs, classes, VECTORS_PER_PROGRAM,
    )  # fmt: skip
    return codes, costs
