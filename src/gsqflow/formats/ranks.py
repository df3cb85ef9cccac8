"""The rank of a linear's binary factors. Planning needs this too, so it is free of torch."""

import math

SCALE_BITS = 16
LEAST_RANK = 8
# Matmuls like multiples of 8. From this rank on, rounding down to one gives up under 2%.
ALIGNED_FROM = 400
KEY_AND_VALUE = ("k_proj", "v_proj")


def rank_for(outputs: int, inputs: int, bits: float, paths: int, factor: float = 1.0) -> int:
    """Return the rank at which the signs and the three scales of all paths take `bits` a weight."""
    edges = outputs + inputs
    exact = (bits * outputs * inputs / paths - SCALE_BITS * edges) / (edges + SCALE_BITS)
    rank = math.floor(factor * max(LEAST_RANK, exact))
    rank -= rank % 8 if rank >= ALIGNED_FROM else 0
    return min(max(LEAST_RANK, rank), outputs, inputs)


def factor_bytes(outputs: int, inputs: int, rank: int, paths: int) -> int:
    signs = rank * (math.ceil(outputs / 8) + math.ceil(inputs / 8))
    return paths * (signs + SCALE_BITS // 8 * (outputs + inputs + rank))
