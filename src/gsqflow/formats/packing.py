"""Codes at their true bit width, in the `pack-quantized` layout of compressed-tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Grid, UniformGrid
from gsqflow.formats.weight import OPTIONAL_PARTS, QuantizedWeight

CODES, SCALE, SHAPE = "weight_packed", "weight_scale", "weight_shape"
LEVELS = "weight_levels"  # of a grid with gaps, whose codes are packed as their places among these


def pack_codes(codes: Tensor, bits: int, places: NDArray[np.int8] | None = None) -> Tensor:
    """Write each row, a multiple of 32 long, as a little-endian bit stream in int32 words.

    With `places`, each code is first replaced by the entry there for its byte.
    """
    codes = codes.cpu().flatten(1)
    packed = torch.empty(len(codes), codes.shape[1] * bits // 32, dtype=torch.int32)
    # A few rows at a time, since the temporaries of a whole head would take many gigabytes.
    for rows in cache_sized(len(codes), codes.device, codes.shape[1] // 8):
        part = codes[rows].numpy()
        part = part if places is None else places.take(part.view(np.uint8))
        packed[rows] = _pack_rows(part, bits)
    return packed


def _pack_rows(codes: NDArray[np.int8], bits: int) -> Tensor:
    unsigned = codes.astype(np.uint8) + np.uint8(1 << (bits - 1))
    # Eight codes fill `bits` whole bytes.
    octets, word = unsigned.reshape(-1, 8), np.dtype("<u4" if bits <= 4 else "<u8")
    stream = np.zeros(len(octets), word)
    for position in range(8):
        stream |= octets[:, position].astype(word) << (position * bits)
    used = np.ascontiguousarray(stream.view(np.uint8).reshape(-1, word.itemsize)[:, :bits])
    return torch.from_numpy(used.reshape(len(codes), -1).view("<i4"))


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """Return each row's codes, on the device that holds `packed`."""
    if bits == 8:
        return packed.contiguous().view(torch.int8) ^ -128
    used = packed.contiguous().view(torch.uint8).reshape(-1, bits)
    word = torch.int32 if bits <= 4 else torch.int64
    stream = torch.nn.functional.pad(used, (0, word.itemsize - bits)).view(word)[:, 0]
    if packed.is_cpu:
        octets = torch.empty(len(stream), 8, dtype=torch.int8)
        for position in range(8):
            octets[:, position] = (stream >> (position * bits)).bitwise_and_((1 << bits) - 1)
    else:  # distillation unpacks for every pass, and a GPU would wait for so many launches
        shifts = torch.arange(0, 8 * bits, bits, dtype=word, device=packed.device)
        octets = (stream.unsqueeze(1) >> shifts).to(torch.int8).bitwise_and_((1 << bits) - 1)
    return octets.view(len(packed), -1).add_(-(1 << (bits - 1)))


def packed_codes(codes: Tensor, grid: Grid) -> dict[str, Tensor]:
    if isinstance(grid, UniformGrid):
        return {CODES: pack_codes(codes, grid.stored_bits)}
    levels, places = np.array(grid.codes, np.int8), np.zeros(256, np.int8)
    places[levels] = np.arange(len(levels)) - (1 << (grid.stored_bits - 1))
    return {CODES: pack_codes(codes, grid.stored_bits, places), LEVELS: torch.from_numpy(levels)}


def pack_weight(weight: QuantizedWeight, grid: Grid) -> dict[str, Tensor]:
    parts = weight.parts().items()
    optional = {f"weight_{name}": part for name, part in parts if name in OPTIONAL_PARTS}
    usual = {SCALE: weight.scales, SHAPE: torch.tensor(weight.codes.shape)}
    return packed_codes(weight.codes, grid) | usual | optional


def unpack_weight(parts: dict[str, Tensor]) -> QuantizedWeight:
    bits = 32 * parts[CODES].shape[1] // int(parts[SHAPE][1])
    optional = (parts.get(f"weight_{name}") for name in OPTIONAL_PARTS)
    codes = unpack_codes(parts[CODES], bits)
    if LEVELS in parts:
        places = codes.add_(1 << (bits - 1)).flatten().int()
        codes = parts[LEVELS].index_select(0, places).view(codes.shape)
    return QuantizedWeight(codes, parts[SCALE], *optional)


def parts_of(tensors: Mapping[str, Tensor], linear: str) -> dict[str, Tensor]:
    """Return the tensors below a linear's name, by the rest of theirs."""
    prefix = f"{linear}."
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
