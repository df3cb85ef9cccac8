"""The one list of GGUF types. Planning reads it too, so it is free of torch."""

from collections.abc import Collection
from dataclasses import dataclass

from gsqflow.formats.widths import TERNARY, Width, grid_codes


@dataclass(frozen=True)
class GgufType:
    number: int  # in a file
    file_type: int  # that of a file which mostly holds this type
    block: int  # weights that share a float16 scale
    size: int  # bytes of a block
    bits: Width  # its widest grid, which also decides its default rates
    implementation: str  # its `GgufFormat`, as MODULE.CLASS within this package
    trainable: bool = True  # whether `quant.format` can name it
    fallback: str | None = None  # the type for rows that aren't whole blocks
    holds_uniform: bool = False  # whether it can store uniform codes with one scale a group
    in_hf: bool = False  # whether compressed-tensors can store its weights

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.size


# From the smallest to the largest.
TYPES = {
    "q1_0": GgufType(41, 40, 128, 18, 1, "uniform.Q1_0", trainable=False, holds_uniform=True),
    "tq1_0": GgufType(
        34, 36, 256, 54, TERNARY, "uniform.TQ1_0", trainable=False, holds_uniform=True
    ),
    "q2_0": GgufType(42, 41, 64, 18, 2, "uniform.Q2_0", trainable=False, holds_uniform=True),
    "q2_k": GgufType(10, 10, 256, 84, 2, "k_quants.Q2_K", fallback="q4_0", holds_uniform=True),
    "q3_k": GgufType(11, 11, 256, 110, 3, "k_quants.Q3_K", fallback="q4_0", holds_uniform=True),
    "q4_0": GgufType(2, 2, 32, 18, 4, "uniform.Q4_0", holds_uniform=True, in_hf=True),
}
TYPE_NAMES = {each.number: name for name, each in TYPES.items()}
TRAINABLE = tuple(name for name, each in TYPES.items() if each.trainable)


def smallest_type(bits: Width, group_size: int, avoid: Collection[str]) -> str:
    """Return the first type whose blocks lie within groups, and whose grid has all the codes."""
    return next(
        name
        for name, each in TYPES.items()
        if each.holds_uniform
        and name not in avoid
        and group_size % each.block == 0
        and set(grid_codes(bits)) <= set(grid_codes(each.bits))
    )
