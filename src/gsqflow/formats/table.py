"""The one list of GGUF types. Planning reads it too, so it is free of torch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gsqflow.formats.widths import CODES, TERNARY, Width


@dataclass(frozen=True)
class GgufType:
    number: int  # in a file
    file_type: int  # that of a file which mostly holds this type
    block: int  # weights that share a float16 scale
    size: int  # bytes of a block
    bits: Width  # its widest grid, which also decides its default rates
    implementation: str  # its `GgufFormat`, as MODULE.CLASS within this package
    trainable: bool = True  # whether `quant.format` can name it
    fallback: str = "f16"  # the type for rows that aren't whole blocks
    holds_uniform: bool = False  # whether it can store uniform codes with one scale a group
    in_hf: bool = False  # whether compressed-tensors can store its weights

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.size

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.size / self.block


_ONLY_HOLDS: dict[str, Any] = {"trainable": False, "holds_uniform": True}
# From the smallest to the largest.
TYPES = {
    "q1_0": GgufType(41, 40, 128, 18, 1, "uniform.Q1_0", **_ONLY_HOLDS),
    "iq1_s": GgufType(19, 24, 256, 50, TERNARY, "i_quants.IQ1_S", fallback="iq4_nl"),
    "tq1_0": GgufType(34, 36, 256, 54, TERNARY, "uniform.TQ1_0", **_ONLY_HOLDS),
    "iq1_m": GgufType(29, 31, 256, 56, TERNARY, "i_quants.IQ1_M", fallback="iq4_nl"),
    "iq2_xxs": GgufType(16, 19, 256, 66, 2, "i_quants.IQ2_XXS", fallback="iq4_nl"),
    "q2_0": GgufType(42, 41, 64, 18, 2, "uniform.Q2_0", **_ONLY_HOLDS),
    "iq2_xs": GgufType(17, 20, 256, 74, 2, "i_quants.IQ2_XS", fallback="iq4_nl"),
    "iq2_s": GgufType(22, 28, 256, 82, 2, "i_quants.IQ2_S", fallback="iq4_nl"),
    "q2_k": GgufType(10, 10, 256, 84, 2, "k_quants.Q2_K", fallback="q4_0", holds_uniform=True),
    "iq3_xxs": GgufType(18, 23, 256, 98, 3, "i_quants.IQ3_XXS", fallback="iq4_nl"),
    "iq3_s": GgufType(21, 26, 256, 110, 3, "i_quants.IQ3_S", fallback="iq4_nl"),
    "q3_k": GgufType(11, 11, 256, 110, 3, "k_quants.Q3_K", fallback="q4_0", holds_uniform=True),
    "iq4_xs": GgufType(23, 30, 256, 136, 4, "i_quants.IQ4_XS", fallback="iq4_nl"),
    "iq4_nl": GgufType(20, 25, 32, 18, 4, "i_quants.IQ4_NL"),
    "q4_0": GgufType(2, 2, 32, 18, 4, "uniform.Q4_0", holds_uniform=True, in_hf=True),
    "q4_k": GgufType(12, 14, 256, 144, 4, "k_quants.Q4_K", fallback="iq4_nl"),
    "q4_1": GgufType(3, 3, 32, 20, 4, "uniform.Q4_1"),
    "q5_0": GgufType(6, 8, 32, 22, 5, "uniform.Q5_0", holds_uniform=True, in_hf=True),
    "q5_k": GgufType(13, 16, 256, 176, 5, "k_quants.Q5_K", fallback="q5_0"),
    "q5_1": GgufType(7, 9, 32, 24, 5, "uniform.Q5_1"),
    "q6_k": GgufType(14, 18, 256, 210, 6, "k_quants.Q6_K", fallback="q5_1", holds_uniform=True),
    "q8_0": GgufType(8, 7, 32, 34, 8, "uniform.Q8_0", holds_uniform=True, in_hf=True),
}
TYPE_NAMES = {kind.number: name for name, kind in TYPES.items()}
TRAINABLE = tuple(name for name, kind in TYPES.items() if kind.trainable)
# llama.cpp rearranges a matrix of these types for an x86 CPU, and so copies a tied head.
REPACKED = ("q2_k", "iq4_nl", "q4_0", "q4_k")
# The types that hold a tensor unquantized, each with the file type of a whole file of it.
UNQUANTIZED = {"f16": 1, "bf16": 32}
# gpt-oss's experts are published in this type. gsqflow can keep it, but doesn't make it.
MXFP4, MXFP4_BITS = "mxfp4", 4.25
# The types for weights that no text calibrates. A codebook needs to know what matters.
ROUNDED_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_0")


def fitting_type(name: str, width: int) -> str:
    """Return the type itself, or the nearest one whose blocks divide a row."""
    while name in TYPES and width % TYPES[name].block:
        name = TYPES[name].fallback
    return name


def types_for(width: int) -> list[str]:
    """Return the types among which a target size chooses for rows of this width."""
    fitting = [name for name in TRAINABLE if width % TYPES[name].block == 0]
    # Where large blocks fit, they do more in the same bytes than small ones.
    large = [name for name in fitting if TYPES[name].block == TYPES["q6_k"].block]
    return [*large, "q8_0"] if large else fitting


def allowed_types(width: int, listed: Collection[str]) -> list[str]:
    """Return the choice for rows of this width, where `gguf.types` may have `listed` types.

    If none of those fits the rows, each gives way to its fallback.
    """
    if not listed:
        return types_for(width)
    fitting = [name for name in listed if width % TYPES[name].block == 0]
    allowed = fitting or [fitting_type(name, width) for name in listed]
    return [name for name in TRAINABLE if name in allowed]


def smallest_type(bits: Width, group_size: int, avoid: Collection[str]) -> str:
    """Return the first type whose blocks lie within groups, and whose grid has all the codes."""
    return next(
        name
        for name, kind in TYPES.items()
        if kind.holds_uniform
        and name not in avoid
        and group_size % kind.block == 0
        and set(CODES[bits]) <= set(CODES[kind.bits])
    )
