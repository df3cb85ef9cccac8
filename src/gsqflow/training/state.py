"""All that training changes, which is what a checkpoint holds."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.process_group import ProcessGroup


class Shard(Protocol):
    """A tensor of the state that is spread over a process group."""

    def gather(self) -> Tensor:
        """Return the whole, which reads the same whatever the group's size."""

    def restore(self, whole: Tensor) -> None:
        """Take this process's part of it."""


class TrainState:
    """Noise, the order of the windows and the rates follow from the step, so none is here."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor | Shard],
        steps: int,
        validations: Tensor,
        device: torch.device,
        process_group: ProcessGroup,
    ) -> None:
        """The trainer changes `tensors` in place. `validations` is its table with no rows yet."""
        self._tensors, self._process_group = tensors, process_group
        self.steps, self.steps_done = steps, 0
        self.losses = torch.zeros(steps, device=device)
        self.validations = validations  # a row holds a step's number, and its held-out losses

    def finish_step(self, loss: Tensor) -> None:
        """Nothing here waits for the device."""
        self.losses[self.steps_done] = loss
        self.steps_done += 1

    def add_validation(self, *losses: float) -> None:
        row = self.validations.new_tensor([[self.steps_done, *losses]])
        self.validations = torch.cat([self.validations, row])

    def curves(self) -> dict[str, Tensor]:
        return {"training_loss": self.losses[: self.steps_done], "held_out_loss": self.validations}

    @torch.no_grad()
    def gather(self) -> dict[str, Tensor]:
        """Return the state on the host. Every process must call this, and rank 0 gets all of it."""
        saved = {
            "steps_done": torch.tensor(self.steps_done),
            "losses": self.losses.cpu(),
            "validations": self.validations,
        }
        for name, tensor in self._tensors.items():
            whole = tensor.detach() if isinstance(tensor, Tensor) else tensor.gather()
            if self._process_group.is_rank_zero:
                saved[name] = whole.cpu()
        return saved

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self._tensors.items():
            if isinstance(tensor, Tensor):
                tensor.copy_(saved[name])
            else:
                tensor.restore(saved[name])
        self.losses.copy_(saved["losses"])
        self.validations = saved.get("validations", self.validations)  # the oldest have none
        self.steps_done = int(saved["steps_done"])
