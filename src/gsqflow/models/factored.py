"""Linears that run from their packed binary factors."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from gsqflow.formats.binary_factors import STORED, Factors


class FactoredLinear(nn.Module):
    """A linear whose signs stay at one bit each. No call builds the dense weight."""

    def __init__(self, stored: Mapping[str, Tensor], bias: Tensor | None) -> None:
        super().__init__()
        for name, tensor in stored.items():
            self.register_buffer(name, tensor)
        self.bias = bias
        self.out_features, self.in_features = (
            stored[STORED[part]].shape[1] for part in ("rows", "columns")
        )

    def forward(self, inputs: Tensor) -> Tensor:
        factors = Factors.from_packed(dict(self.named_buffers()))
        first, second = (matrix.to(inputs.dtype) for matrix in factors.thin())
        return nn.functional.linear(nn.functional.linear(inputs, first), second, self.bias)

    def extra_repr(self) -> str:
        paths, rank = self.get_buffer(STORED["middle"]).shape
        return f"{self.in_features} -> {self.out_features}, paths={paths}, rank={rank}"


def placeholder(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """Return a weight for transformers to load that takes no memory."""
    return torch.zeros((), dtype=dtype).expand(*shape)


def put_factors(model: nn.Module, weight: str, stored: Mapping[str, Tensor]) -> None:
    """Replace the linear that has the weight of this name."""
    name = weight.removesuffix(".weight")
    linear = model.get_submodule(name)
    assert isinstance(linear, nn.Linear | Conv1D)
    model.set_submodule(name, FactoredLinear(stored, linear.bias))
