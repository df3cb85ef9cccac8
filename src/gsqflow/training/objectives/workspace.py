"""What an objective may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Workspace:
    device: torch.device
    sequences: Sequence[int]  # all that will be asked for, ascending
    batch: int  # the sequences of one step
    folder: Path  # for what is computed once, and is too large for the device
    room: int  # bytes on the device for such data, and for activations
    compiled: bool
    loss: str = "normalized"  # as `gumbel.loss` names it
    pool: int | None = None  # the schedule's
    pool_room: Callable[[], int] = int  # bytes on the device for it, once the trainer is there
