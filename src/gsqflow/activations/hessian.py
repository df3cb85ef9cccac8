"""Second moments of a linear's input, on the quantized and the original stream."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from gsqflow.activations.shares import larger_sizes, relative_sizes, token_weights
from gsqflow.device import drift_type
from gsqflow.models.experts.routing import Dispatch

BANDS, BAND_MULTIPLE = 8, 32
# A product in bfloat16 is rounded by 2⁻⁹ of each entry, which may leave `H` indefinite. Shrinkage
# adds its fraction of the diagonal, and from here on that is far more.
SHRINKAGE_FOR_BFLOAT16 = 0.2


class InputStatistics:
    """Accumulates `H = mean(u'u)` and `D = mean((u_original - u)'u)` over weighted tokens."""

    def __init__(
        self, width: int, device: torch.device, weighted: bool = True, shrinkage: float = 0.0
    ) -> None:
        """`shrinkage` is that which `H` is going to get before it is factorized."""
        self._type, self._hessian_type = drift_type(device), _hessian_type(device, shrinkage)
        self._hessian = torch.zeros(width, width, device=device)
        self._drift: Tensor | None = None
        self._lag: Tensor | None = None
        self._weighted = weighted
        self.tokens = 0

    def add(
        self,
        quantized: Tensor,
        original: Tensor | None,
        shares: Tensor | None = None,
        lag: Tensor | None = None,
    ) -> None:
        """Add `[sequences, tokens, width]` inputs. Without `original`, the streams are equal.

        Without `shares`, all tokens have the same.
        `lag` is what the quantized residual stream lacks, where the linear's output is added to it.
        """
        inputs = quantized.flatten(0, -2)
        weights = _weights(quantized, shares, self._weighted)
        weighted = _scaled(inputs, weights, self._hessian_type)
        # H is symmetric, so only the bands that reach its upper triangle are computed.
        with _quick_float32(weighted.device):
            for band in _bands(inputs.shape[1]):
                right = weighted[:, band.start :]
                _add_product(self._hessian[band, band.start :], weighted[:, band], right)
        weighted = weighted.to(self._type)
        if original is not None:
            if self._drift is None:
                self._drift = torch.zeros_like(self._hessian)
            difference = _difference(original.flatten(0, -2), inputs, self._type)
            limited = weights
            if self._weighted:
                fractions = relative_sizes(quantized) / larger_sizes(quantized, original)
                limited = weights * fractions.view(-1, 1)
            _add_product(self._drift, _scaled(difference, limited, self._type), weighted)
        if lag is not None:
            if self._lag is None:
                self._lag = self._hessian.new_zeros(lag.shape[-1], inputs.shape[1])
            _add_product(self._lag, _scaled(lag.flatten(0, -2), weights, self._type), weighted)
        self.tokens += len(inputs)

    # These turn the sums into means in place, since each may take gigabytes. Add nothing later.

    @cached_property
    def lag(self) -> Tensor | None:
        return None if self._lag is None else self._lag.div_(self.tokens)

    @cached_property
    def hessian(self) -> Tensor:
        hessian = self._hessian.div_(self.tokens)
        for band in _bands(len(hessian)):  # several times quicker than one transposition
            corner = hessian[band, band]
            corner.copy_(corner.triu() + corner.triu(1).T)
            hessian[band.stop :, band] = hessian[band, band.stop :].contiguous().T
        return hessian

    @cached_property
    def drift(self) -> Tensor:
        if self._drift is None:
            return torch.zeros_like(self._hessian)
        return self._drift.div_(self.tokens)


class ExpertStatistics:
    """Accumulates `H` as a sum over each expert's tokens, weighted by their gates too."""

    def __init__(
        self,
        experts: int,
        width: int,
        device: torch.device,
        weighted: bool = True,
        shrinkage: float = 0.0,
    ) -> None:
        self._type, self._weighted = _hessian_type(device, shrinkage), weighted
        self.hessians = torch.zeros(experts, width, width, device=device)

    def add(self, inputs: Tensor, dispatch: Dispatch, shares: Tensor | None = None) -> None:
        """Add inputs with one row, and one of the `shares`, for each of the dispatch's pairs."""
        weights = _weights(inputs, shares, self._weighted) * dispatch.gates
        # An expert at a time, since a product for all at once would be as large as the sums.
        for expert, (start, end) in enumerate(pairwise([0, *dispatch.ends.tolist()])):
            if start < end:
                weighted = _scaled(inputs[start:end], weights[start:end], self._type)
                with _quick_float32(weighted.device):
                    _add_product(self.hessians[expert], weighted, weighted)


def _weights(inputs: Tensor, shares: Tensor | None, weighted: bool) -> Tensor:
    if weighted:
        return token_weights(inputs, shares)
    return torch.ones(inputs.shape[:-1].numel(), 1, device=inputs.device)


def _hessian_type(device: torch.device, shrinkage: float) -> torch.dtype:
    return drift_type(device) if shrinkage >= SHRINKAGE_FOR_BFLOAT16 else torch.float32


def _bands(width: int) -> list[slice]:
    size = BAND_MULTIPLE * math.ceil(width / BANDS / BAND_MULTIPLE)
    return [slice(start, start + size) for start in range(0, width, size)]


def _scaled(rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.to(dtype) * weights.to(dtype)


def _difference(original: Tensor, quantized: Tensor, dtype: torch.dtype) -> Tensor:
    """Subtract before rounding to `dtype`, since the two are close."""
    return original.to(torch.promote_types(original.dtype, dtype)) - quantized


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        total += left.T @ right


@contextmanager
def _quick_float32(device: torch.device) -> Iterator[None]:
    """On a CPU that computes in bfloat16, let oneDNN take float32 matmuls from MKL.

    That halves their time on AMD's. It may round the factors, but not the sums, so `H` stays
    positive semidefinite.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if drift_type(device) == torch.bfloat16 else before
    try:
        yield
    finally:
        matmul.fp32_precision = before
