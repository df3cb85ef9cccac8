"""The only keys under which vLLM takes gpt-oss's packed experts. It skips the usual ones.

Each expert has two matrices: `w13`, in which the rows of the gate and of up alternate, and `w2`.
Only codes and scales are stored so. vLLM would mistake a `w13_weight_shape` for a stack of dense
weights, so each linear's `weight_shape` keeps its usual key.
"""

import re

_LINEARS = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
_MATRIX_OF = {linear: matrix for matrix, linears in _LINEARS.items() for linear in linears}
_EXPERT, _PART = r"(.*\.experts\.\d+)", "(weight_packed|weight_scale)"
_JOINT_KEY = re.compile(rf"{_EXPERT}\.({'|'.join(_LINEARS)})_{_PART}")
_USUAL_KEY = re.compile(rf"{_EXPERT}\.({'|'.join(_MATRIX_OF)})\.{_PART}")


def joint_key(key: str) -> str:
    """Return the key under which vLLM takes this tensor's rows. Most keys stay as they are."""
    if not (match := _USUAL_KEY.fullmatch(key)):
        return key
    expert, linear, part = match.groups()
    return f"{expert}.{_MATRIX_OF[linear]}_{part}"


def usual_keys(key: str) -> list[str]:
    """Undo `joint_key`. The tensors give a row each in turn, in this order."""
    if not (match := _JOINT_KEY.fullmatch(key)):
        return [key]
    expert, matrix, part = match.groups()
    return [f"{expert}.{linear}.{part}" for linear in _LINEARS[matrix]]
