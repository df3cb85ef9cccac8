"""Splitting elementwise work so that its temporaries stay small."""

import torch

from gsqflow.portions import PROFILES


def cache_sized(count: int, device: torch.device, weights_per_item: int = 1) -> list[slice]:
    size = max(1, PROFILES[device.type].weights_per_chunk // weights_per_item)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def tiles(
    sets: int, count: int, device: torch.device, weights_per_item: int
) -> list[tuple[slice, slice]]:
    """Split sets of `count` items each into cache-sized tiles. Small sets share a tile."""
    parts = cache_sized(count, device, weights_per_item)
    together = cache_sized(sets, device, count * weights_per_item)
    return [(some, part) for some in together for part in parts]
