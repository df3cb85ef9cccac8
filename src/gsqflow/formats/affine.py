"""Evenly spaced codes with a scale and a bias for each group, as MLX has them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gsqflow.formats.base import FittedFormat
from gsqflow.formats.packing import pack_codes, unpack_codes
from gsqflow.formats.scaling import Scaling
from gsqflow.formats.uniform import Uniform
from gsqflow.formats.weight import QuantizedWeight

# What MLX stores of a matrix. A weight is `scale * code + bias`, and its code is unsigned.
MLX_PARTS = ("weight", "scales", "biases")


class Affine(Uniform, FittedFormat):
    TRAINS_BIASES = True

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.group_size, minimums=True, dtype=self.dtype)


def to_mlx(weight: QuantizedWeight, bits: int) -> dict[str, Tensor]:
    """Return `MLX_PARTS` for evenly spaced codes, with or without biases of their own."""
    middle = 1 << (bits - 1)  # which packing adds to each code
    if weight.min_scales is None:
        codes, biases = weight.codes, -middle * weight.scales  # exact, as that is a power of two
    else:
        codes, biases = weight.codes + (int(weight.code_offset) - middle), -weight.min_scales
    words = pack_codes(codes, bits).view(torch.uint32)
    return dict(zip(MLX_PARTS, (words, weight.scales, biases), strict=True))


def from_mlx(parts: Mapping[str, Tensor], bits: int) -> QuantizedWeight:
    words, scales, biases = (parts[name] for name in MLX_PARTS)
    codes, lift = unpack_codes(words.view(torch.int32), bits), torch.tensor(float(1 << (bits - 1)))
    return QuantizedWeight(codes, scales, min_scales=-biases, lift=lift)
