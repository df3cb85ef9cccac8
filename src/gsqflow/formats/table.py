"""The GGUF types that hold our codes exactly. Planning needs this too, so it is free of torch."""

from collections.abc import Collection
from dataclasses import dataclass

from gsqflow.formats.widths import TERNARY, Width, grid_codes

SUB_BLOCK = 16  # weights of a K-quant block that share a multiplier


@dataclass(frozen=True)
class BlockType:
    number: int  # in a file
    file_type: int  # that of a file which mostly holds this type
    block: int  # weights that share a float16 scale
    size: int  # bytes of a block
    bits: Width  # its widest grid

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.size


# From the smallest to the largest.
TYPES = {
    "q1_0": BlockType(41, 40, 128, 18, 1),
    "tq1_0": BlockType(34, 36, 256, 54, TERNARY),
    "q2_0": BlockType(42, 41, 64, 18, 2),
    "q2_k": BlockType(10, 10, 256, 84, 2),
    "q3_k": BlockType(11, 11, 256, 110, 3),
    "q4_0": BlockType(2, 2, 32, 18, 4),
}
TYPE_NAMES = {each.number: name for name, each in TYPES.items()}


def smallest_type(bits: Width, group_size: int, avoid: Collection[str]) -> str:
    """Return the first type whose blocks lie within groups, and whose grid has all the codes."""
    return next(
        name
        for name, each in TYPES.items()
        if name not in avoid
        and group_size % each.block == 0
        and set(grid_codes(bits)) <= set(grid_codes(each.bits))
    )
