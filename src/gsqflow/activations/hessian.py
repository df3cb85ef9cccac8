"""Second moments of a linear's input, on the quantized and the original stream."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from gsqflow.device import drift_type
from gsqflow.models.experts.routing import Dispatch

OUTLIER_NORM = 4.0  # in medians; longer tokens are scaled down to this length
MEDIAN_SEQUENCES = 32
BANDS = 6


class _TokenWeights:
    """Scales down outliers such as attention sinks, whose huge norms would dominate `H`."""

    def __init__(self, device: torch.device, limited: bool) -> None:
        self._norms, self._limited = torch.empty(0, device=device), limited
        self._sequences = 0

    def __call__(self, inputs: Tensor, sequences: int) -> Tensor:
        if not self._limited:
            return torch.ones_like(inputs[:, :1])
        norms = inputs.norm(dim=1)
        # A running median settles within a batch, and spares a first pass over the data.
        if self._sequences < MEDIAN_SEQUENCES:
            self._norms = torch.cat([self._norms, norms])
        self._sequences += sequences
        limit = OUTLIER_NORM * self._norms.median()
        return torch.where(norms > limit, limit / norms, 1.0).unsqueeze(1)


class InputStatistics:
    """Accumulates `H = mean(u'u)` and `D = mean((u_original - u)'u)` over weighted tokens."""

    def __init__(self, width: int, device: torch.device, limit_outliers: bool = True) -> None:
        self._drift_type = drift_type(device)  # only D's: rounding could make H indefinite
        self._hessian = torch.zeros(width, width, device=device)
        self._drift: Tensor | None = None
        self._lag: Tensor | None = None
        self._weigh = _TokenWeights(device, limit_outliers)
        self.tokens = 0

    def add(self, quantized: Tensor, original: Tensor | None, lag: Tensor | None = None) -> None:
        """Add `[sequences, ..., width]` inputs. Without `original`, the streams are equal.

        `lag` is what the quantized residual stream lacks, where the linear's output is added to it.
        """
        inputs = quantized.flatten(0, -2).float()
        weights = self._weigh(inputs, len(quantized))
        weighted = inputs * weights
        # H is symmetric, so only the bands that reach its upper triangle are computed.
        band = math.ceil(inputs.shape[1] / BANDS)
        for start in range(0, inputs.shape[1], band):
            right = weighted[:, start:]
            self._hessian[start : start + band, start:].addmm_(right[:, :band].T, right)
        if original is not None:
            difference = (original.flatten(0, -2).float() - inputs).mul_(weights)
            if self._drift is None:
                self._drift = torch.zeros_like(self._hessian)
            self._add_product(self._drift, difference, weighted)
        if lag is not None:
            if self._lag is None:
                self._lag = inputs.new_zeros(lag.shape[-1], inputs.shape[1])
            self._add_product(self._lag, lag.flatten(0, -2) * weights, weighted)
        self.tokens += len(inputs)

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self._drift_type == torch.float32:
            total.addmm_(left.T, right)
        else:
            total += left.to(self._drift_type).T @ right.to(self._drift_type)

    @property
    def lag(self) -> Tensor | None:
        return None if self._lag is None else self._lag / self.tokens

    @property
    def hessian(self) -> Tensor:
        return self._hessian.triu().add_(self._hessian.triu(1).T).div_(self.tokens)

    @property
    def drift(self) -> Tensor:
        return torch.zeros_like(self._hessian) if self._drift is None else self._drift / self.tokens


class ExpertStatistics:
    """Accumulates `H` and `D` as sums over each expert's tokens, weighted by their gates too."""

    def __init__(
        self, experts: int, width: int, device: torch.device, limit_outliers: bool = True
    ) -> None:
        self.hessians = torch.zeros(experts, width, width, device=device)
        self.drifts = torch.zeros_like(self.hessians)
        self._weigh = _TokenWeights(device, limit_outliers)

    def add(
        self, quantized: Tensor, original: Tensor | None, dispatch: Dispatch, sequences: int
    ) -> None:
        """Add inputs with one row for each of the dispatch's pairs."""
        inputs = quantized.float()
        weights = self._weigh(inputs, sequences) * dispatch.gates
        weighted = inputs * weights
        self.hessians += grouped_mm(weighted.T, weighted, offs=dispatch.ends)
        if original is not None:
            difference = (original.float() - inputs).mul_(weights)
            self.drifts += grouped_mm(difference.T, weighted, offs=dispatch.ends)
