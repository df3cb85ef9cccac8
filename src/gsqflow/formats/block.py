"""A block's quantized weights, and their layouts as named tensors."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from safetensors.torch import save
from torch import Tensor

from gsqflow.formats.base import WeightFormat
from gsqflow.formats.binary_factors import STORED, Factors
from gsqflow.formats.packing import CODES, parts_of, unpack_weight
from gsqflow.formats.weight import QuantizedWeight

AnyWeight = TypeVar("AnyWeight", bound=QuantizedWeight | Factors)


@dataclass(frozen=True)
class QuantizedBlock(Generic[AnyWeight]):
    linears: dict[str, AnyWeight]  # by module name within the block
    norms: dict[str, Tensor]  # by parameter name within the block, in the model's type

    def __or__(self, other: Self) -> Self:
        return type(self)(self.linears | other.linears, self.norms | other.norms)

    @property
    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.linears.values())

    def parameters(self) -> dict[str, Tensor]:
        """Return the float32 parameters that stand in for the block's own."""
        parameters: dict[str, Tensor] = {}
        for name, weight in self.linears.items():
            parameters |= weight.parameters(name)
        return parameters | {name: norm.float() for name, norm in self.norms.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self._named({name: weight.parts() for name, weight in self.linears.items()})

    def digest(self) -> str:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors().items()}
        return hashlib.sha256(save(tensors)).hexdigest()

    def packed(self, formats: Mapping[str, WeightFormat[AnyWeight]]) -> dict[str, Tensor]:
        return self._named({name: formats[name].pack(w) for name, w in self.linears.items()})

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor]) -> "QuantizedBlock[Any]":
        coded = {n: QuantizedWeight(**parts_of(tensors, n)) for n in modules_with(tensors, "codes")}
        factored = {n: Factors(**parts_of(tensors, n)) for n in modules_with(tensors, "middle")}
        return QuantizedBlock(coded | factored, norms_in(tensors))

    @staticmethod
    def from_packed(tensors: dict[str, Tensor]) -> "QuantizedBlock[Any]":
        coded = {n: unpack_weight(parts_of(tensors, n)) for n in modules_with(tensors, CODES)}
        names = modules_with(tensors, STORED["middle"])
        factored = {n: Factors.from_packed(parts_of(tensors, n)) for n in names}
        return QuantizedBlock(coded | factored, norms_in(tensors))

    def flipped_share(
        self, initial: "QuantizedBlock[Any]", linears: Iterable[str] | None = None
    ) -> float:
        """Return the fraction of codes or signs that differ from those of `initial`."""
        names = self.linears if linears is None else linears
        flips = [flip for n in names for flip in self.linears[n].flips(initial.linears[n])]
        return sum(int(flip.count_nonzero()) for flip in flips) / sum(map(Tensor.numel, flips))

    def _named(self, parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        named = dict(self.norms)
        for linear, tensors in parts.items():
            named |= {f"{linear}.{part}": tensor for part, tensor in tensors.items()}
        return named


def modules_with(tensors: dict[str, Tensor], part: str) -> list[str]:
    return sorted(key.removesuffix(f".{part}") for key in tensors if key.endswith(f".{part}"))


def norms_in(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = (key for key in sorted(tensors) if key.endswith(".weight"))
    return {key: tensors[key] for key in weights if tensors[key].ndim == 1}
