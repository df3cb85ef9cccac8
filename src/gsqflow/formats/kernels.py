"""The Triton kernel for the search in a codebook. It never stores the distances to all entries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TARGETS_PER_PROGRAM = 128


@triton.jit
def minima_kernel(
    minima, targets, weights, entries, count, programs_per_set,
    ENTRIES: tl.constexpr, SIZE: tl.constexpr, NUMBERED: tl.constexpr,
    CLASSES: tl.constexpr, TARGETS: tl.constexpr,
):  # fmt: skip
    set_index = tl.program_id(0).to(tl.int64) // programs_per_set
    target = tl.program_id(0) % programs_per_set * TARGETS + tl.arange(0, TARGETS)[None, :]
    group = tl.arange(0, CLASSES)[:, None]
    least = tl.full((CLASSES, TARGETS), 0x7FFFFFFF, tl.int32)
    for first in range(0, ENTRIES, CLASSES):
        distance = tl.zeros((CLASSES, TARGETS), tl.float32)
        for column in tl.static_range(SIZE):
            line = set_index * SIZE + column
            value = tl.load(targets + line * count + target, target < count, 0.0)
            miss = value - tl.load(entries + (first + group) * SIZE + column)
            distance += tl.load(weights + line) * miss * miss
        bits = distance.to(tl.int32, bitcast=True)
        if NUMBERED:
            bits = bits & -ENTRIES | first + group
        least = tl.minimum(least, bits)
    tl.store(minima + (set_index * CLASSES + group) * count + target, least, target < count)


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
