"""What training a whole model needs: FSDP, the rates, and a state that keeps the best step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gsqflow.config.whole_model import WholeModelTraining
from gsqflow.process_group import ProcessGroup
from gsqflow.training.adam import Adam
from gsqflow.training.schedule import DECAYS
from gsqflow.training.state import Part, TrainState


class Diverged(Exception):
    """The held-out loss isn't finite, so no further step could help."""


def rate_share(settings: WholeModelTraining, step: int) -> float:
    """Return the share of the full rates. It would reach zero one step after the last."""
    warmup = settings.warmup or 0
    if step < warmup:
        return (step + 1) / (warmup + 1)
    taken, steps = step - warmup, settings.steps - warmup
    if settings.decay == "cosine_restarts":
        return DECAYS["cosine"](taken * settings.cycles % steps / steps)
    if settings.decay == "wsd":
        return min(1.0, (1 - taken / steps) / (1 - settings.stable_share))
    return DECAYS[settings.decay](taken / steps)


def sharding(process_group: ProcessGroup, device: torch.device) -> Callable[[nn.Module], Any]:
    if process_group.size == 1:
        return lambda module: module
    # Late, since these take seconds to import.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return partial(fully_shard, mesh=init_device_mesh(device.type, (process_group.size,)))


def whole(tensor: Any) -> Any:
    """Gather a tensor, if it is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class BestStep:
    """A copy of the parameters at the best step so far."""

    def __init__(self, adam: Adam) -> None:
        self._adam = adam
        self._kept = {name: each.detach().clone() for name, each in adam.parameters.items()}

    def train_state(
        self, steps: int, scores: int, device: torch.device, process_group: ProcessGroup
    ) -> TrainState:
        """Return one that saves this copy and the optimizer. A validation has so many `scores`."""
        tensors = self._adam.tensors() | {f"{name}.best": each for name, each in self._kept.items()}
        counts = {name: each for name, each in tensors.items() if not each.ndim}
        parts = {n: _own_part(each, process_group) for n, each in tensors.items() if each.ndim}
        validations = torch.zeros(0, 1 + scores, dtype=torch.float64)
        return TrainState(counts, steps, validations, device, process_group, parts)

    @torch.no_grad()
    def keep(self) -> None:
        for name, parameter in self._adam.parameters.items():
            self._kept[name].copy_(parameter)

    @torch.no_grad()
    def restore(self) -> None:
        for name, parameter in self._adam.parameters.items():
            parameter.copy_(self._kept[name])


def _own_part(tensor: Any, process_group: ProcessGroup) -> Part:
    """FSDP shares out the rows, so each process has one stretch of the flattened tensor."""
    local: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    start = process_group.share(len(tensor)).start * math.prod(tensor.shape[1:])
    return Part(local.view(local.numel()), start)
