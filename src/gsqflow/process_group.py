"""The processes that train together. Alone, every operation here does nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """Return this process's part of `count` items. The last ones may get fewer, or none."""
        per_rank = math.ceil(count / self.size)
        return range(min(self.rank * per_rank, count), min((self.rank + 1) * per_rank, count))

    def gather(self, part: Tensor, count: int) -> Tensor:
        """Join the processes' shares of `count` rows."""
        if self.size == 1:
            return part
        per_rank = math.ceil(count / self.size)
        whole = part.new_empty(per_rank * self.size, *part.shape[1:])
        _collective("all_gather_single", "all_gather_into_tensor")(whole, _padded(part, per_rank))
        return whole[:count]

    def sum_shares(self, whole: Tensor) -> Tensor:
        """Add up the processes' tensors, and return this one's share of the rows."""
        if self.size == 1:
            return whole
        per_rank = math.ceil(len(whole) / self.size)
        part = whole.new_empty(per_rank, *whole.shape[1:])
        _collective("reduce_scatter_single", "reduce_scatter_tensor")(
            part, _padded(whole, per_rank * self.size)
        )
        return part[: len(self.share(len(whole)))]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up the processes' tensors, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """Return for each flag whether any process has raised it. No GPU takes part."""
        return self.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()


def _collective(name: str, older_name: str) -> Callable[[Tensor, Tensor], object]:
    """Return a collective that torch renamed within the versions that we support."""
    return getattr(distributed, name if hasattr(distributed, name) else older_name)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


SINGLE_PROCESS = ProcessGroup()
