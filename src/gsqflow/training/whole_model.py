"""What `distill` and `train` share: FSDP, the learning rates, and keeping the best step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, SupportsFloat, TypeVar

import torch
from torch import Tensor, nn

from gsqflow.config.whole_model import WholeModelTraining
from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.process_group import ProcessGroup
from gsqflow.training.adam import Adam
from gsqflow.training.loop import train
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import DECAYS
from gsqflow.training.state import Part, TrainState

T = TypeVar("T")


class Validation(NamedTuple):
    step: int
    loss: float
    accuracy: float = math.nan


class _Diverged(Exception):
    """The held-out loss isn't finite, so no further step could help."""


class WholeModelTrainer(ABC):
    """Trains, validates and keeps the best step, the same alone, under torchrun and under Ray."""

    def __init__(
        self,
        adam: Adam,
        settings: WholeModelTraining,
        runtime: Runtime,
        lr_keys: str,
        may_diverge_at_once: bool,
        accuracy: Callable[[], float] | None = None,
    ) -> None:
        """`lr_keys` names the config's learning rates, for messages. A divergence before any step
        was better than the start is an error, unless `may_diverge_at_once`.

        `accuracy` adds a column to the validations. Unless it is NaN, it decides which step is
        best, and the loss only breaks ties.
        """
        self._adam, self._optimizing, self._runtime = adam, settings, runtime
        self._process_group = runtime.process_group
        self.lr_keys, self._accuracy = lr_keys, accuracy
        self._may_diverge_at_once = may_diverge_at_once
        # A lone GPU needs its room for the parameters and their moments.
        place = "cpu" if self._process_group.size == 1 else runtime.device
        self._best = {n: p.detach().to(place, copy=True) for n, p in adam.parameters.items()}

        saved = adam.tensors() | {f"{name}.best": tensor for name, tensor in self._best.items()}
        counters = {name: tensor for name, tensor in saved.items() if not tensor.ndim}
        parts = {
            name: local_part(tensor, self._process_group)
            for name, tensor in saved.items()
            if tensor.ndim
        }
        validations = torch.zeros(0, 3 if accuracy else 2, dtype=torch.float64)
        self.state = TrainState(
            counters, settings.steps, validations, runtime.device, self._process_group, parts
        )

    @abstractmethod
    def micro_batch_losses(self, step: int) -> Iterator[Tensor]:
        """Yield terms that add up to this process's loss. FSDP takes the processes' mean."""

    @abstractmethod
    def held_out_loss(self) -> float:
        """Return the mean for each token, over all processes."""

    def run(self) -> tuple[Validation, Validation]:
        """Train, and return to the best step. Return the first validation and the best one."""
        try:
            train(self, self._runtime.supervisor, self._optimizing.validation_steps, self._validate)
            self._validate()
        except _Diverged:
            if not self.state.steps_done:
                raise GsqflowError("The held-out loss isn't finite even before training.") from None
            problem = f"Training diverged by step {self.state.steps_done}. Lower {self.lr_keys}."
            if not (self._best_validation().step or self._may_diverge_at_once):
                raise GsqflowError(problem) from None
            logger.warning(problem)
        self._return_to_best()
        return self._validations()[0], self._best_validation()

    def begin(self) -> None:
        if not len(self.state.validations):
            self._validate()

    def step(self) -> None:
        step = self.state.steps_done
        self.state.finish_step(self._descend(step, lr_fraction(self._optimizing, step)))

    def _descend(self, step: int, fraction: float) -> Tensor:
        """Learn from a step's batch at this fraction of the rates, and return its loss."""
        total = torch.zeros((), device=self._runtime.device)
        for loss in self.micro_batch_losses(step):
            loss.backward()
            total += loss.detach()
        self._adam.step(fraction, self._optimizing.clip)
        return self._process_group.sum(total) / self._process_group.size

    @torch.no_grad()
    def _return_to_best(self) -> None:
        for name, parameter in self._adam.parameters.items():
            parameter.copy_(self._best[name])

    @torch.no_grad()
    def _validate(self) -> None:
        """Record the held-out scores, and copy the parameters if they are the best so far."""
        step, loss = self.state.steps_done, self.held_out_loss()
        logger.info("Held-out loss after %d steps: %.6g", step, loss)
        if not math.isfinite(loss):
            raise _Diverged
        scores = (loss, self._accuracy()) if self._accuracy else (loss,)
        self.state.add_validation(*scores)
        if self._best_validation().step == step:
            for name, parameter in self._adam.parameters.items():
                self._best[name].copy_(parameter)

    def _validations(self) -> list[Validation]:
        return [Validation(int(step), *scores) for step, *scores in self.state.validations.tolist()]

    def _best_validation(self) -> Validation:
        """Return the best of the steps that beat the start in some score, or else the start."""

        def rank(validation: Validation) -> tuple[float, float]:
            return 0.0 if math.isnan(validation.accuracy) else -validation.accuracy, validation.loss

        start, *later = self._validations()
        better = (one for one in later if one.loss < start.loss or one.accuracy > start.accuracy)
        return min(better, key=rank, default=start)


def lr_fraction(settings: WholeModelTraining, step: int) -> float:
    """Return the fraction of the full learning rates, which reaches zero after the last step."""
    warmup = settings.warmup or 0
    if step < warmup:
        return (step + 1) / (warmup + 1)
    taken, steps = step - warmup, settings.steps - warmup
    if settings.decay == "cosine_restarts":
        return DECAYS["cosine"](taken * settings.cycles % steps / steps)
    if settings.decay == "wsd":
        return min(1.0, (1 - taken / steps) / (1 - settings.stable_share))
    return DECAYS[settings.decay](taken / steps)


def sum_over_batches(
    score: Callable[[Sequence[T]], SupportsFloat],
    items: Sequence[T],
    size: int,
    process_group: ProcessGroup,
) -> float:
    """Share out batches of `size` items among the processes, and add up all their scores."""
    total = torch.zeros((), dtype=torch.float64)
    for start in range(0, len(items), size * process_group.size):
        if batch := items[start + size * process_group.rank :][:size]:
            total += float(score(batch))
        else:
            score(items[:1])  # since FSDP needs every process in each pass
    return float(process_group.sum(total))


def sharding(process_group: ProcessGroup, device: torch.device) -> Callable[[nn.Module], Any]:
    """Return a function that shards a module with FSDP, or leaves it be in a lone process."""
    if process_group.size == 1:
        return lambda module: module
    # Late, since these take seconds to import.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return partial(fully_shard, mesh=init_device_mesh(device.type, (process_group.size,)))


def whole(tensor: Any) -> Any:
    """Gather a tensor, if it is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local_part(tensor: Any, process_group: ProcessGroup) -> Part:
    """Return this process's stretch of the flattened tensor, since FSDP shards by rows."""
    local: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    start = process_group.share(len(tensor)).start * math.prod(tensor.shape[1:])
    return Part(local.view(local.numel()), start)
