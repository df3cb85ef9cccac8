"""The statistics of each distinct input of a block's linears."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.activations.sets import StateStream
from gsqflow.activations.shares import Shares, shares_at
from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.models.block import Block, Inputs


class BlockStatistics:
    def __init__(
        self, linears: Collection[str], device: torch.device, weighted: bool, shares: Shares
    ) -> None:
        self._linears, self._device = linears, device
        self._weighted, self._shares = weighted, shares
        self._sums: dict[tuple[str, ...], InputStatistics] = {}

    @property
    def shared_inputs(self) -> list[tuple[str, ...]]:
        return list(self._sums)

    def add(
        self, inputs: Inputs, drifted: Inputs | None, sequences: Sequence[int], used: int
    ) -> None:
        """Add the first `used` of a batch's sequences. Without `drifted`, the streams are equal."""
        for readers, values in inputs.items():
            if not (names := tuple(name for name in readers if name in self._linears)):
                continue
            width = values.shape[-1]
            if names not in self._sums:
                self._sums[names] = InputStatistics(width, self._device, self._weighted)
            sums, clean = self._sums[names], values.reshape(len(sequences), -1, width)
            shares = shares_at(self._shares, readers[0], sequences[:used])
            if drifted is None:
                sums.add(clean[:used], None, shares)
            else:
                sums.add(drifted[readers].reshape(clean.shape)[:used], clean[:used], shares)

    def tensors(self, layer: int) -> dict[str, Tensor]:
        """Return each input's matrices, under the first of the linears that read it."""
        tensors: dict[str, Tensor] = {}
        for names, sums in self._sums.items():
            tensors |= named_statistics(sums, names[0], layer)
        return tensors


def is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())  # which copies nothing


def named_statistics(sums: InputStatistics, linear: str, layer: int) -> dict[str, Tensor]:
    """Return one input's matrices as they are stored, and refuse any that aren't finite."""
    tensors = {f"{linear}.hessian": sums.hessian, f"{linear}.drift": sums.drift}
    if (lag := sums.lag) is not None:
        tensors[f"{linear}.lag"] = lag
    for name, tensor in tensors.items():
        if not is_finite(tensor):
            raise GsqflowError(f"Layer {layer}'s {name} holds NaN or infinite values.")
    return tensors


@torch.no_grad()
def input_statistics(
    block: Block,
    linears: Collection[str],
    stream: StateStream,
    windows: range,
    weighted: bool,
    shares: Shares,
) -> BlockStatistics:
    """Return the statistics of one stream alone, which have no drift."""
    statistics = BlockStatistics(linears, stream.device, weighted, shares)
    batches = stream.batches(windows, block.layer)
    for sequences, states in zip(stream.passes(windows), batches, strict=True):
        with block_precision(stream.device):
            inputs = block.inputs(states)
        statistics.add(inputs, None, sequences, len(sequences))
    return statistics
