"""A block's quantized weights, and their layouts as named tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gsqflow.formats.grid import QuantizedWeight
from gsqflow.formats.packing import PACKED, pack_weight, parts_of, unpack_weight
from gsqflow.formats.widths import Width, stored_bits


@dataclass(frozen=True)
class QuantizedBlock:
    linears: dict[str, QuantizedWeight]  # by module name within the block
    norms: dict[str, Tensor]  # by parameter name within the block, in the model's type

    def __or__(self, other: "QuantizedBlock") -> "QuantizedBlock":
        return QuantizedBlock(self.linears | other.linears, self.norms | other.norms)

    @property
    def weight_count(self) -> int:
        return sum(weight.codes.numel() for weight in self.linears.values())

    def parameters(self) -> dict[str, Tensor]:
        """Return the float32 parameters that stand in for the block's own."""
        dense = {f"{name}.weight": weight.dequantize() for name, weight in self.linears.items()}
        return dense | {name: norm.float() for name, norm in self.norms.items()}

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.norms)
        for name, weight in self.linears.items():
            tensors |= {f"{name}.{part}": tensor for part, tensor in weight.parts().items()}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        linears = {
            name: QuantizedWeight(**parts_of(tensors, name))
            for name in modules_with(tensors, "codes")
        }
        return cls(linears, norms_in(tensors))

    def packed(self, bits: Mapping[str, Width]) -> dict[str, Tensor]:
        tensors = dict(self.norms)
        for name, weight in self.linears.items():
            parts = pack_weight(weight, stored_bits(bits[name]))
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return tensors

    @classmethod
    def from_packed(cls, tensors: dict[str, Tensor]) -> Self:
        linears = {
            name: unpack_weight(parts_of(tensors, name)) for name in modules_with(tensors, PACKED)
        }
        return cls(linears, norms_in(tensors))

    def flipped_share(self, start: "QuantizedBlock") -> float:
        """Return the share of codes that differ from those of `start`."""
        flips = [weight.codes != start.linears[name].codes for name, weight in self.linears.items()]
        flipped = sum(int(torch.count_nonzero(flip)) for flip in flips)
        return flipped / sum(flip.numel() for flip in flips)


def modules_with(tensors: dict[str, Tensor], part: str) -> list[str]:
    return sorted(key.removesuffix(f".{part}") for key in tensors if key.endswith(f".{part}"))


def norms_in(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = (key for key in sorted(tensors) if key.endswith(".weight"))
    return {key: tensors[key] for key in weights if tensors[key].ndim == 1}
