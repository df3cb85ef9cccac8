"""What changes from one step of the Gumbel relaxation to the next."""

import torch

from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.process_group import ProcessGroup
from gsqflow.seeds import derive_seed
from gsqflow.training.schedule import Schedule


def annealed(schedule: Schedule, step: int) -> tuple[float, float, float]:
    """Return the logits' gain kappa, the temperature tau and the fraction of the learning rates."""
    gumbel = schedule.gumbel
    progress = step / max(1, gumbel.steps - 1)
    kappa, tau = (first + (last - first) * progress for first, last in (gumbel.kappa, gumbel.tau))
    return kappa, tau, schedule.lr_fraction(step)


class Step:
    """The current step's settings, as numbers and in tensors that stay where they are.

    The tensors are filled from tables on the device, so a step needs no copy from the host, and
    one that was recorded as a CUDA graph can be replayed as any other.
    """

    def __init__(
        self, schedule: Schedule, process_group: ProcessGroup, device: torch.device
    ) -> None:
        self._schedule, self._device = schedule, device
        self.batches = schedule.batches(process_group)
        draws = range(len(self.batches))
        self._seeds = [derive_seed(schedule.seed, "noise", draw) for draw in draws]
        values = [annealed(schedule, draw // schedule.gumbel.draws) for draw in draws]
        self._tables = (
            torch.tensor(values, device=device),
            torch.tensor(self._seeds, device=device).unsqueeze(1),
            torch.tensor(self.batches, dtype=torch.long, device=device),
        )
        # `values` holds kappa, tau and the fraction of the learning rates.
        self.values, self.seed, self.batch_on_device = (table[0].clone() for table in self._tables)
        self.move_to(0)

    def move_to(self, step: int, draw: int = 0) -> None:
        """Take on the settings, the batch and the noise of one draw of a step."""
        self.kappa, self.tau, self.lr_fraction = annealed(self._schedule, step)
        number = step * self._schedule.gumbel.draws + draw
        self.batch = self.batches[number]
        self.noise = GumbelNoise(self._seeds[number], self._device)
        tensors = self.values, self.seed, self.batch_on_device
        for tensor, table in zip(tensors, self._tables, strict=True):
            tensor.copy_(table[number])
