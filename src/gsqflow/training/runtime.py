"""Where and how an algorithm runs. Nothing here is part of a job's key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from gsqflow.config.schema import Cuda
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup
from gsqflow.training.state import Resumable
from gsqflow.training.triton_support import uses_triton

Report = Callable[[int, int], None]  # is told how much of how much is done


class Supervisor:
    """Saves, resumes and reports long work. This base class does none of that."""

    def resume(self, state: Resumable) -> None:
        """Restore the state, if an earlier attempt left one."""

    def after_step(self, state: Resumable) -> None:
        """Save the state if it is time to, or stop the training with an exception."""

    def report(self, done: int, total: int, loss: float | None = None) -> None:
        """Say how far the work has come."""


@dataclass(frozen=True)
class Runtime:
    device: torch.device = CPU
    process_group: ProcessGroup = SINGLE_PROCESS
    supervisor: Supervisor = field(default_factory=Supervisor)
    scratch: Path | None = None  # for what is too large for the device; by default TMPDIR
    cuda: Cuda = field(default_factory=Cuda)
    chooses_precision: bool = True  # whether the config leaves the type of the matmuls open
    suits_bfloat16: bool = True  # as `preflight` has found of the model
    validation_steps: int = 100  # between the held-out losses that a layer's training logs
    micro_batch: int | None = None  # of the whole model
    activation_checkpointing: bool = True  # likewise

    def activation_type(self, weight_type: torch.dtype) -> torch.dtype:
        """Return the type in which to store the activations of a model that has such weights."""
        is_half = weight_type != torch.float32  # float16 takes bfloat16 too, for its range
        return torch.bfloat16 if is_half and self.suits_bfloat16 else torch.float32

    @cached_property
    def fused(self) -> bool:
        """Whether to use the Triton kernels."""
        return uses_triton(self.cuda.kernels, self.device)
