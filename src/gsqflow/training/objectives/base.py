"""What a trainer asks of an objective, and what it gives one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.models.block import Parameters


@dataclass(frozen=True)
class Workspace:
    """What an objective may use."""

    device: torch.device
    sequences: Sequence[int]  # all that will be asked for, ascending
    training: int  # so many of the first sequences aren't held out
    batch: int  # the sequences of one step
    folder: Path  # for what is computed once, and is too large for the device
    room: int  # bytes on the device for such data, and for activations
    compiled: bool
    loss: str = "normalized"  # as `gumbel.loss` names it
    pool: int | None = None  # the schedule's
    pool_room: Callable[[], int] = int  # bytes on the device for it, once the trainer is there


class Objective(Protocol):
    micro_batch: int  # the most sequences in one call
    is_static: bool  # whether every call launches the same kernels, and reads only `on_device`

    def describe(self) -> str:
        """Say for the log how the objective is computed."""

    def expect(self, batches: Iterable[Sequence[int]]) -> None:
        """Take note of the calls to come, so that their data can be loaded ahead."""

    def __call__(
        self, parameters: Parameters, sequences: Sequence[int], on_device: Tensor
    ) -> Tensor:
        """Return the mean loss of some sequences, whose numbers are also `on_device`."""


def micro_batches(count: int, limit: int) -> list[slice]:
    return [slice(start, min(start + limit, count)) for start in range(0, count, limit)]


def announce(objective: Objective, batches: Iterable[Sequence[int]]) -> None:
    limit = objective.micro_batch
    objective.expect(batch[part] for batch in batches for part in micro_batches(len(batch), limit))


def loss_terms(
    objective: Objective,
    parameters: Parameters,
    batch: Sequence[int],
    on_device: Tensor,
    total: int,
) -> Iterator[Tensor]:
    """Yield terms that add up to the batch's part of the mean over `total` sequences."""
    for part in micro_batches(len(batch), objective.micro_batch):
        yield objective(parameters, batch[part], on_device[part]) * len(batch[part]) / total


@torch.no_grad()
def mean_loss(objective: Objective, parameters: Parameters, sequences: Sequence[int]) -> float:
    on_device = torch.tensor(sequences, device=next(iter(parameters.values())).device)
    return sum(map(float, loss_terms(objective, parameters, sequences, on_device, len(sequences))))
