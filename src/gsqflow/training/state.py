"""All that training changes, which is what a checkpoint holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.process_group import ProcessGroup


class Shard(Protocol):
    """A tensor of the state that is spread over a process group."""

    def gather(self) -> Tensor:
        """Return the whole, which reads the same whatever the group's size."""

    def restore(self, whole: Tensor) -> None:
        """Take this process's part of the whole."""


@dataclass(frozen=True)
class Part:
    """This process's stretch of a flat tensor that is too large to gather."""

    values: Tensor
    start: int

    def restore(self, saved: Tensor, start: int) -> None:
        """Copy what a saved stretch, which begins at `start`, has in common with this one."""
        first, last = max(start, self.start), min(start + len(saved), self.start + len(self.values))
        if first < last:
            overlap = self.values[first - self.start : last - self.start]
            overlap.copy_(saved[first - start : last - start])


class Resumable(Protocol):
    """Work that goes in steps, between which it can be saved."""

    @property
    def steps(self) -> int: ...

    @property
    def steps_done(self) -> int: ...

    def gather(self) -> dict[str, Tensor]:
        """Return the state on the host. Every process must call this, and rank 0 gets all of it."""

    def own_parts(self) -> dict[str, Tensor]:
        """Return the rest of the state, which each process saves for itself."""

    def restore(self, saved: Mapping[str, Tensor], parts: Sequence[Mapping[str, Tensor]]) -> None:
        """Take on a saved state, whose `parts` may be of another number of processes."""


class TrainState:
    """What a checkpoint holds. Noise, batches and the schedule follow from the step alone."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor | Shard],
        steps: int,
        validations: Tensor,
        device: torch.device,
        process_group: ProcessGroup,
        parts: Mapping[str, Part] | None = None,
    ) -> None:
        """The trainer changes `tensors` in place. `validations` is its table with no rows yet."""
        self._tensors, self._parts, self._process_group = tensors, parts or {}, process_group
        self.steps, self.steps_done = steps, 0
        self.losses = torch.zeros(steps, device=device)
        self.validations = validations  # a row holds a step's number, and its held-out losses
        self.rate: float | None = None  # the learning rate, if trials have chosen it

    def finish_step(self, loss: Tensor) -> None:
        """Record a step's loss, without waiting for the device."""
        self.losses[self.steps_done] = loss
        self.steps_done += 1

    def add_validation(self, *losses: float) -> None:
        row = self.validations.new_tensor([[self.steps_done, *losses]])
        self.validations = torch.cat([self.validations, row])

    def curves(self) -> dict[str, Tensor]:
        return {"training_loss": self.losses[: self.steps_done], "held_out_loss": self.validations}

    @torch.no_grad()
    def gather(self) -> dict[str, Tensor]:
        saved = {
            "steps_done": torch.tensor(self.steps_done),
            "losses": self.losses.cpu(),
            "validations": self.validations,
        }
        if self.rate:
            saved["rate"] = torch.tensor(self.rate, dtype=torch.float64)
        for name, tensor in self._tensors.items():
            whole = tensor.detach() if isinstance(tensor, Tensor) else tensor.gather()
            if self._process_group.is_rank_zero:
                # Adam's counters are on the host, and go on counting while a GPU's state is saved.
                saved[name] = whole.to("cpu", copy=not whole.ndim)
        if self._process_group.size == 1:
            # Copies even of what is on the host, where a GPU's training goes on changing it.
            is_late = self.losses.is_cuda
            saved |= {n: part.values.to("cpu", copy=is_late) for n, part in self._parts.items()}
        return saved

    def own_parts(self) -> dict[str, Tensor]:
        parts = self._parts.items() if self._process_group.size > 1 else ()
        starts = {f"{name}.start": torch.tensor(part.start) for name, part in parts}
        return starts | {name: part.values.cpu() for name, part in parts}

    @torch.no_grad()
    def restore(
        self, saved: Mapping[str, Tensor], parts: Sequence[Mapping[str, Tensor]] = ()
    ) -> None:
        for file in parts or [saved]:
            for name, part in self._parts.items():
                part.restore(file[name], int(file.get(f"{name}.start", 0)))
        for name, tensor in self._tensors.items():
            if isinstance(tensor, Tensor):
                tensor.copy_(saved[name])
            else:
                tensor.restore(saved[name])
        self.losses.copy_(saved["losses"])
        self.validations = saved.get("validations", self.validations)  # the oldest have none
        self.rate = float(saved["rate"]) if "rate" in saved else None
        self.steps_done = int(saved["steps_done"])
