"""Codes at their true bit width, in the `pack-quantized` layout of compressed-tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from gsqflow.formats.grid import BLOCK_PARTS, Grid, QuantizedWeight

PACKED, SCALE, SHAPE = PACKED_PARTS = ("weight_packed", "weight_scale", "weight_shape")


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Write each row, a multiple of 32 long, as a little-endian bit stream in int32 words."""
    unsigned = (codes.cpu() - Grid(bits).low).numpy().astype(np.uint8)
    # Eight codes fill `bits` whole bytes.
    octets = unsigned.reshape(-1, 8)
    stream = np.zeros(len(octets), "<u4")
    for position in range(8):
        stream |= octets[:, position].astype("<u4") << (position * bits)
    used = np.ascontiguousarray(stream.view(np.uint8).reshape(-1, 4)[:, :bits])
    return torch.from_numpy(used.reshape(len(codes), -1).view("<i4"))


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """Return each row's codes, on the device that holds `packed`."""
    used = packed.contiguous().view(torch.uint8).reshape(-1, bits)
    stream = torch.nn.functional.pad(used, (0, 4 - bits)).view(torch.int32)[:, 0]
    octets = torch.empty(len(stream), 8, dtype=torch.int8, device=packed.device)
    for position in range(8):
        octets[:, position] = (stream >> (position * bits)).bitwise_and_((1 << bits) - 1)
    return octets.view(len(packed), -1).add_(Grid(bits).low)


def pack_weight(weight: QuantizedWeight, bits: int) -> dict[str, Tensor]:
    return {
        PACKED: pack_codes(weight.codes, bits),
        SCALE: weight.scales,
        SHAPE: torch.tensor(weight.codes.shape),
    } | {f"weight_{name}": each for name, each in weight.parts().items() if name in BLOCK_PARTS}


def unpack_weight(parts: dict[str, Tensor]) -> QuantizedWeight:
    bits = 32 * parts[PACKED].shape[1] // int(parts[SHAPE][1])
    further = (parts.get(f"weight_{name}") for name in BLOCK_PARTS)
    return QuantizedWeight(unpack_codes(parts[PACKED], bits), parts[SCALE], *further)


def parts_of(tensors: Mapping[str, Tensor], linear: str) -> dict[str, Tensor]:
    """Return the tensors below a linear's name, by the rest of theirs."""
    prefix = f"{linear}."
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
