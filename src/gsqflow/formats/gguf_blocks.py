"""Codes and scales as the bytes of GGUF's blocks, and back."""

from collections.abc import Callable

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from gsqflow.formats.grid import LIFT, QuantizedWeight
from gsqflow.formats.table import SUB_BLOCK, TYPE_NAMES, TYPES


def encode(weight: QuantizedWeight, type_name: str) -> Tensor:
    """Return `[rows, bytes]`. A group of several blocks gives its scale to each."""
    codes = weight.codes.reshape(-1, TYPES[type_name].block)
    scales = weight.scales.flatten().repeat_interleave(len(codes) // weight.scales.numel())
    parts = _ENCODERS[type_name](codes, scales.half().unsqueeze(1), weight)
    return torch.cat([part.view(torch.uint8) for part in parts], 1).view(len(weight.codes), -1)


def decode(data: Tensor, type_name: str) -> QuantizedWeight:
    """Read `[rows, bytes]` of any type but TQ1_0."""
    parts = _DECODERS[type_name](data.reshape(-1, TYPES[type_name].size))
    return QuantizedWeight(*(part.reshape(len(data), -1) for part in parts))


def dequantize(data: Tensor, type_number: int) -> Tensor:
    """Return float32 rows, by the gguf library wherever that knows the type."""
    if (name := TYPE_NAMES.get(type_number)) in ("q1_0", "q2_0"):
        return decode(data, name).dequantize()
    values = quants.dequantize(data.numpy(), GGMLQuantizationType(type_number))
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))


def _join(values: Tensor, bits: int, run: int) -> Tensor:
    """Pack each block's values. Of `8 / bits` runs in a row, a byte holds one value of each."""
    runs = values.to(torch.uint8).reshape(len(values), -1, 8 // bits, run)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(1)
    return (runs << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _split(data: Tensor, bits: int, run: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8).unsqueeze(1)
    runs = data.reshape(len(data), -1, 1, run) >> shifts
    return (runs & ((1 << bits) - 1)).flatten(1).to(torch.int8)


def _half(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16)


def _multipliers(codes: Tensor, weight: QuantizedWeight) -> Tensor:
    ones = torch.ones_like(codes[:, :SUB_BLOCK])
    return ones if weight.multipliers is None else weight.multipliers.reshape(ones.shape)


def _to_tq1_0(codes: Tensor, scales: Tensor, _: QuantizedWeight) -> list[Tensor]:
    """The library packs the digits. Given codes for weights, it has nothing to round."""
    blocks = quants.quantize(codes.float().numpy(), GGMLQuantizationType.TQ1_0)
    return [torch.from_numpy(blocks[:, :-2].copy()), scales]


def _to_q2_k(codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
    mins = multipliers = _multipliers(codes, weight)
    min_scales = LIFT * scales
    if weight.mins is not None and weight.min_scales is not None:
        mins, min_scales = weight.mins.reshape(mins.shape), weight.min_scales.reshape(-1, 1)
    both = _join(torch.cat([multipliers, mins], 1), 4, SUB_BLOCK)
    return [both, _join(codes + LIFT, 2, 32), scales, min_scales]


def _from_q2_k(blocks: Tensor) -> list[Tensor]:
    both, codes, scales, min_scales = blocks.split([16, 64, 2, 2], 1)
    multipliers, mins = _split(both, 4, SUB_BLOCK).chunk(2, 1)
    return [_split(codes, 2, 32) - LIFT, _half(scales), multipliers, mins, _half(min_scales)]


def _to_q3_k(codes: Tensor, scales: Tensor, weight: QuantizedWeight) -> list[Tensor]:
    codes, multipliers = codes + 4, _multipliers(codes, weight) + 32
    return [
        *(_join(codes >> 2, 1, 32), _join(codes & 3, 2, 32)),
        *(_join(multipliers & 15, 4, 8), _join(multipliers >> 4, 2, 4), scales),
    ]


def _from_q3_k(blocks: Tensor) -> list[Tensor]:
    high, low, low_multipliers, high_multipliers, scales = blocks.split([32, 64, 8, 4, 2], 1)
    codes = 4 * _split(high, 1, 32) + _split(low, 2, 32) - 4
    multipliers = 16 * _split(high_multipliers, 2, 4) + _split(low_multipliers, 4, 8) - 32
    return [codes, _half(scales), multipliers]


_ENCODERS: dict[str, Callable[[Tensor, Tensor, QuantizedWeight], list[Tensor]]] = {
    "q1_0": lambda codes, scales, _: [scales, _join(codes > 0, 1, 1)],
    "tq1_0": _to_tq1_0,
    # Its grid is -1 to 2, which is ours mirrored.
    "q2_0": lambda codes, scales, _: [-scales, _join(1 - codes, 2, 1)],
    "q2_k": _to_q2_k,
    "q3_k": _to_q3_k,
    "q4_0": lambda codes, scales, _: [scales, _join(codes + 8, 4, 16)],
}
_DECODERS: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "q1_0": lambda blocks: [2 * _split(blocks[:, 2:], 1, 1) - 1, _half(blocks[:, :2])],
    "q2_0": lambda blocks: [1 - _split(blocks[:, 2:], 2, 1), -_half(blocks[:, :2])],
    "q2_k": _from_q2_k,
    "q3_k": _from_q3_k,
    "q4_0": lambda blocks: [_split(blocks[:, 2:], 4, 16) - 8, _half(blocks[:, :2])],
}
