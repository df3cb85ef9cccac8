"""Dense weights from quantized tensors: ours, compressed-tensors' integers, FP8 and MXFP4."""

import math

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.formats.binary_factors import STORED, Factors
from gsqflow.formats.packing import CODES, LEVELS, SHAPE, unpack_codes, unpack_weight
from gsqflow.formats.weight import OPTIONAL_PARTS

# What a checkpoint may store in place of, or beside, the tensor whose key these are appended to.
PACKED_SUFFIX, SHAPE_SUFFIX, LEVELS_SUFFIX = (
    part.removeprefix("weight") for part in (CODES, SHAPE, LEVELS)
)
SCALE_SUFFIXES = ("_scale", "_scale_inv")  # the second is DeepSeek's name, and multiplies too
ZERO_SUFFIX = "_zero_point"
MXFP4_CODES, MXFP4_SCALES = "_blocks", "_scales"
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's fourth bit is its sign
FACTOR_SUFFIXES = {part: name.removeprefix("weight") for part, name in STORED.items()}
SUFFIXES = (
    *FACTOR_SUFFIXES.values(),  # of which the first is none at all
    *(PACKED_SUFFIX, SHAPE_SUFFIX, ZERO_SUFFIX, *SCALE_SUFFIXES, MXFP4_CODES, MXFP4_SCALES),
    *(LEVELS_SUFFIX, *(f"_{part}" for part in OPTIONAL_PARTS)),
)


def dequantize(key: str, parts: dict[str, Tensor], block: list[int] | None) -> Tensor:
    """Return float32 weights. `parts` are by suffix, and `block` is a scale's reach, if stated."""
    if MXFP4_CODES in parts:
        return _from_mxfp4(key, parts[MXFP4_CODES], parts[MXFP4_SCALES])
    named = {f"weight{suffix}": tensor for suffix, tensor in parts.items()}
    if STORED["middle"] in named:
        return Factors.from_packed(named).dequantize()
    if LEVELS in named or any(f"weight_{part}" in named for part in OPTIONAL_PARTS):
        return unpack_weight(named).dequantize()
    scales = next(parts[suffix] for suffix in SCALE_SUFFIXES if suffix in parts).float()
    if PACKED_SUFFIX in parts:
        rows, columns = parts[SHAPE_SUFFIX].tolist()
        bits = 32 * parts[PACKED_SUFFIX].shape[1] // columns
        values = unpack_codes(parts[PACKED_SUFFIX], bits)[:, :columns].float()
        if ZERO_SUFFIX in parts:  # packed down its columns
            zeros = unpack_codes(parts[ZERO_SUFFIX].T, bits)[:, :rows].T
            values -= _expand_scales(key, zeros.float(), values.shape, None)
    else:
        values = parts[""].float()
    return values.mul_(_expand_scales(key, scales, values.shape, block))


def _from_mxfp4(key: str, codes: Tensor, exponents: Tensor) -> Tensor:
    """Decode gpt-oss's `[experts, outputs, blocks, 16]` into `[experts, inputs, outputs]`."""
    if codes.shape[:-1] != exponents.shape or {codes.dtype, exponents.dtype} != {torch.uint8}:
        raise GsqflowError(f"{key}{MXFP4_CODES} and its scales are not in the form of MXFP4.")
    levels = torch.tensor([*E2M1, *(-level for level in E2M1)], device=codes.device)
    by_byte = torch.cartesian_prod(levels, levels).flip(1)  # the low half of a byte comes first
    values = by_byte[codes.int()].flatten(-2)
    return values.mul_((exponents.float() - 127).exp2().unsqueeze(-1)).flatten(-2).mT


def _expand_scales(key: str, scales: Tensor, shape: torch.Size, block: list[int] | None) -> Tensor:
    """Repeat each scale over the weights that it covers."""
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for axis, stated in zip((-2, -1), block or (0, 0), strict=True):
        size, count = shape[axis], scales.shape[axis]
        if count in (1, size):
            continue
        reach = stated if stated and count == math.ceil(size / stated) else size // count
        if not reach or count != math.ceil(size / reach):
            raise GsqflowError(f"{key} is {list(shape)}, which its scales don't divide.")
        scales = scales.repeat_interleave(reach, axis).narrow(axis, 0, size)
    return scales
