"""A matrix as binary low-rank factors: the sum over paths of `diag(h) U diag(l) V diag(g)`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from gsqflow.formats.base import WeightFormat
from gsqflow.formats.ranks import factor_bytes
from gsqflow.formats.weight import storable_scales

SIGNS, SCALES = ("left", "right"), ("rows", "middle", "columns")
# The left signs take the dense weight's name. A loader that knows no factors then fails on their
# shape, where it would fill a missing weight with random numbers.
STORED = {"left": "weight"} | {part: f"weight_{part}" for part in ("right", *SCALES)}
SCALE_TYPE = torch.bfloat16
# Among a block's parameters, these two stand in for a linear's weight, which is their product.
THIN_IN, THIN_OUT = "thin_in", "thin_out"
SHARPNESS = 100.0
LATENT_SIZE = 0.02  # the mean magnitude of latent signs, for which that sharpness is meant


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, latents: Tensor, smooth: bool) -> Tensor:
        context.save_for_backward(latents)
        context.smooth = smooth
        return signs_of(latents)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (latents,) = context.saved_tensors
        if context.smooth:
            return gradient * SHARPNESS * (1 - torch.tanh(SHARPNESS * latents).square()), None
        return gradient * (latents.abs() < 1), None


def signs_of(latents: Tensor) -> Tensor:
    return 1 - 2 * (latents < 0).float()


def trainable_signs(latents: Tensor, gradient: str) -> Tensor:
    return _Sign.apply(latents, gradient == "smooth")


def pack_signs(signs: Tensor) -> Tensor:
    """Write each row as a little-endian stream of bits, which are 1 for a positive sign."""
    bits = torch.nn.functional.pad((signs >= 0).to(torch.uint8), (0, -signs.shape[-1] % 8))
    shifts = torch.arange(8, dtype=torch.uint8, device=signs.device)
    return (bits.unflatten(-1, (-1, 8)) << shifts).sum(-1, dtype=torch.uint8)


def unpack_signs(packed: Tensor, count: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    bits = ((packed.unsqueeze(-1) >> shifts) & 1).flatten(-2)[..., :count]
    return 2 * bits.to(torch.int8) - 1


@dataclass(frozen=True)
class Factors:
    left: Tensor  # [paths, rank, outputs]: signs, or the latent values whose signs they are
    right: Tensor  # [paths, rank, inputs]
    rows: Tensor  # [paths, outputs]
    middle: Tensor  # [paths, rank]
    columns: Tensor  # [paths, inputs]

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[1], self.columns.shape[1]

    def hardened(self) -> Self:
        """Return signs in place of latent values, and the scales as they are stored."""
        signs = {part: signs_of(getattr(self, part)).to(torch.int8) for part in SIGNS}
        scales = {part: storable_scales(getattr(self, part), SCALE_TYPE) for part in SCALES}
        return replace(self, **signs, **scales)

    def thin(self) -> tuple[Tensor, Tensor]:
        """Return the `[ranks, inputs]` and `[outputs, ranks]` matrices, with the scales in them."""
        first = self.right * self.columns.float().unsqueeze(1)
        second = self.left * self.rows.float().unsqueeze(1) * self.middle.float().unsqueeze(2)
        return first.flatten(0, 1), second.flatten(0, 1).T

    def thin_parameters(self, linear: str) -> dict[str, Tensor]:
        return dict(zip((f"{linear}.{THIN_IN}", f"{linear}.{THIN_OUT}"), self.thin(), strict=True))

    def parameters(self, linear: str) -> dict[str, Tensor]:
        return self.hardened().thin_parameters(linear)

    def parts(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def flips(self, initial: Self) -> list[Tensor]:
        return [(getattr(self, part) < 0) != (getattr(initial, part) < 0) for part in SIGNS]

    def dequantize(self) -> Tensor:
        first, second = self.hardened().thin()
        with torch.autocast(first.device.type, enabled=False):
            return second @ first

    def packed(self) -> dict[str, Tensor]:
        hard = vars(self.hardened())
        return {STORED[n]: pack_signs(part) if n in SIGNS else part for n, part in hard.items()}

    @classmethod
    def from_packed(cls, stored: Mapping[str, Tensor]) -> Self:
        left, right, rows, middle, columns = (stored[name] for name in STORED.values())
        signs = unpack_signs(left, rows.shape[1]), unpack_signs(right, columns.shape[1])
        return cls(*signs, rows, middle, columns)


class BinaryFactors(WeightFormat[Factors]):
    def pack(self, weight: Factors) -> dict[str, Tensor]:
        return weight.packed()

    def size(self, weight: Factors) -> int:
        paths, rank = weight.middle.shape
        return factor_bytes(*weight.shape, rank, paths)

    def describe(self, weight: Factors) -> dict[str, Any]:
        (paths, rank), bits = weight.middle.shape, 8 * self.size(weight) / math.prod(weight.shape)
        return {"shape": list(weight.shape), "paths": paths, "rank": rank, "bits_per_weight": bits}
