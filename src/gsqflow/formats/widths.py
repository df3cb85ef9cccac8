"""What each value of `bits` means. Planning needs this too, so it is free of torch."""

import math
from fractions import Fraction
from typing import Final, Literal

TERNARY = "ternary"
Width = float | str  # ternary, 1 to 6 or 8; a fraction only for binary factors
NEAREST: Final = "nearest"
# How far training may move a code to either side, or that it may only take the next nearest.
Shifts = int | Literal["nearest"]
CODES: dict[Width, range] = {
    1: range(-1, 2, 2),
    TERNARY: range(-1, 2),
    2: range(-2, 2),
    3: range(-4, 4),
    4: range(-8, 8),
    5: range(-16, 16),
    6: range(-32, 32),
    8: range(-127, 128),  # llama.cpp's products would overflow on -128
}


def stored_bits(bits: Width) -> int:
    """Return a packed code's bits. compressed-tensors has no ternary, and its 1 bit is -1 or 0."""
    return 2 if bits in (1, TERNARY) else int(bits)


def nominal_bits(bits: Width) -> float:
    """Return a number by which widths of any kind compare."""
    return math.log2(len(CODES[bits])) if isinstance(bits, str) else bits


def budget_bits(target: float, weights: int) -> int:
    return math.floor(Fraction(str(target)) * weights)
