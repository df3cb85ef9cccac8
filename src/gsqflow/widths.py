"""What each value of `bits` means. Planning needs this too, so it is free of torch."""

import math

TERNARY = "ternary"
_CODES: dict[int | str, range] = {
    1: range(-1, 2, 2),
    TERNARY: range(-1, 2),
    2: range(-2, 2),
    3: range(-4, 4),
    4: range(-8, 8),
}


def grid_codes(bits: int | str) -> range:
    return _CODES[bits]


def stored_bits(bits: int | str) -> int:
    """compressed-tensors has no ternary type, and its single bit means -1 or 0."""
    return 2 if bits in (1, TERNARY) else int(bits)


def information_bits(bits: int | str) -> float:
    """The least that a code could be stored in."""
    return math.log2(len(_CODES[bits]))
