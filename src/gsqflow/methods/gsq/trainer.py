"""Joint training of one block's codes, scales and norm weights."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Protocol

import torch
from torch import Tensor

from gsqflow.formats.block import QuantizedBlock
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit, TrainedLinear
from gsqflow.training.cuda_graph import Replayed
from gsqflow.training.lion import LionParameter
from gsqflow.training.schedule import Schedule, Step

Parameters = dict[str, Tensor]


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


def _sum_of_squares(tensors: Iterable[Tensor]) -> Any:
    return sum(torch.linalg.vector_norm(each, dtype=torch.float32) ** 2 for each in tensors)


@torch.no_grad()
def mean_loss(objective: Objective, parameters: Parameters, sequences: Sequence[int]) -> float:
    on_device = torch.tensor(sequences, device=next(iter(parameters.values())).device)
    return sum(map(float, loss_terms(objective, parameters, sequences, on_device, len(sequences))))


class BlockTrainer:
    """With a team, each process takes a share of the batch, and holds a share of the state."""

    def __init__(
        self,
        start: QuantizedBlock,
        linears: dict[str, LinearInit],
        objective: Objective,
        schedule: Schedule,
        engine: Engine,
    ) -> None:
        self._start, self._objective, self._schedule, self._engine = (
            start,
            objective,
            schedule,
            engine,
        )
        firsts = accumulate((weight.codes.numel() for weight in start.linears.values()), initial=0)
        self._linears = {
            name: TrainedLinear(weight, linears[name], engine, first)
            for (name, weight), first in zip(start.linears.items(), firsts, strict=False)
        }
        self._norms = {name: LionParameter(norm) for name, norm in start.norms.items()}
        device = next(iter(start.linears.values())).codes.device
        self._step = Step(schedule, engine.process_group, device)
        self._loss = torch.zeros((), device=device)
        self.losses = torch.zeros(schedule.steps, device=device)
        self.steps_done = 0
        self.validations = torch.zeros(0, 3)  # a step's number, and its soft and hard loss
        alone = engine.process_group.size == 1 and schedule.draws == 1
        replayable = engine.graphs and engine.fused and objective.is_static and alone
        self._replayed = Replayed() if replayable else None
        self._announce()

    def describe(self) -> str:
        return (
            f"{'Triton kernels' if self._engine.fused else 'plain PyTorch'}, "
            f"micro-batches of {self._objective.micro_batch}, {self._objective.describe()}, "
            f"{'a' if self._replayed else 'no'} CUDA graph"
        )

    def step(self) -> None:
        """Launch the next step. Nothing here waits for the device; the loss lands in `losses`."""
        self._step.move_to(self.steps_done)
        if self._replayed:
            self._replayed(self._compute)
        else:
            self._compute()
        self.losses[self.steps_done] = self._loss
        self.steps_done += 1

    def validate(self, sequences: Sequence[int]) -> tuple[float, float]:
        """Return and note the loss of a soft draw and of the hard codes. Training is unaffected."""
        self._step.move_to(self.steps_done - 1)
        soft = mean_loss(self._objective, self._sample(), sequences)
        hard = mean_loss(self._objective, self.result().parameters(), sequences)
        row = torch.tensor([[self.steps_done, soft, hard]])
        self.validations = torch.cat([self.validations, row])
        return soft, hard

    def result(self) -> QuantizedBlock:
        """Return the hard codes, with scales and norms rounded as they will be stored."""
        linears = {name: linear.result() for name, linear in self._linears.items()}
        norms = {
            name: self._norms[name].value.to(norm.dtype) for name, norm in self._start.norms.items()
        }
        return QuantizedBlock(linears, norms)

    def state(self) -> dict[str, Tensor]:
        """Return all that a step changes. Noise, data order and rates follow from the step.

        The whole team must call this, and only its leader gets the linears' state.
        """
        state = {"steps_done": torch.tensor(self.steps_done), "losses": self.losses}
        state["validations"] = self.validations
        for name, linear in self._linears.items():
            for part, tensor in linear.state():
                if self._engine.process_group.is_rank_zero:
                    state[f"{name}.{part}"] = tensor.cpu()
        for name, norm in self._norms.items():
            state |= {f"{name}.change": norm.change, f"{name}.momentum": norm.momentum}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, linear in self._linears.items():
            linear.restore(state, f"{name}.")
        for name, norm in self._norms.items():
            norm.change.copy_(state[f"{name}.change"])
            norm.momentum.copy_(state[f"{name}.momentum"])
        self.losses.copy_(state["losses"])
        self.validations = state.get("validations", self.validations)
        self.steps_done = int(state["steps_done"])
        self._announce()

    def _announce(self) -> None:
        announce(self._objective, self._step.batches[self.steps_done * self._schedule.draws :])

    def _sample(self) -> Parameters:
        weights = {f"{n}.weight": linear.sample(self._step) for n, linear in self._linears.items()}
        return weights | {name: norm.value for name, norm in self._norms.items()}

    def _compute(self) -> None:
        step, draws = self._step, self._schedule.draws
        # A recorded step would keep a plain number for ever.
        rate_share = step.values[2] if self._engine.fused else step.rate_share
        self._loss.zero_()
        grad_norms: Parameters = {}
        for draw in range(draws):
            if draw:
                step.move_to(self.steps_done, draw)
            for name, gradient in self._own_gradients():
                if name in self._norms:
                    grad_norms[name] = grad_norms[name] + gradient if draw else gradient
                elif draws == 1:
                    self._linears[name].update(gradient, step, rate_share)
                else:
                    self._linears[name].accumulate(gradient, step)
        for linear in self._linears.values() if draws > 1 else ():
            linear.apply(step)
        for name, norm in self._norms.items():
            norm.update(grad_norms[name], rate_share * self._schedule.norm_rate)
        self._engine.process_group.sum(self._loss)

    def _own_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Draw weights, and yield the team's gradients for what this process trains."""
        process_group, found = self._engine.process_group, self._gradients(self._sample())
        norms = {name: process_group.sum(found.pop(name)) for name in self._norms}
        shares = (
            (n, each.own_share(found.pop(f"{n}.weight"))) for n, each in self._linears.items()
        )
        if self._schedule.clip is None:
            yield from chain(shares, norms.items())
            return
        own = dict(shares)
        total = process_group.sum(_sum_of_squares(own.values())) + _sum_of_squares(norms.values())
        # A draw's gradient is its part of the batch's mean, so the limit is shared out too.
        factor = (self._schedule.clip / self._schedule.draws / total.sqrt()).clamp_max(1)
        yield from ((name, gradient * factor) for name, gradient in (own | norms).items())

    def _gradients(self, parameters: Parameters) -> Parameters:
        step, leaves = self._step, [each.requires_grad_() for each in parameters.values()]
        # A sum is taken in float32. A lone gradient can stay in the weights' type.
        summed = (
            len(step.batch) > self._objective.micro_batch or self._engine.process_group.size > 1
        )
        sums: Parameters = {}
        for term in loss_terms(
            self._objective, parameters, step.batch, step.batch_on_device, self._schedule.batch
        ):
            self._loss += term.detach()
            found = (
                torch.autograd.grad(term, leaves, allow_unused=True) if term.requires_grad else ()
            )
            for name, gradient in zip(parameters, found, strict=False):
                if gradient is not None and name in sums:
                    sums[name] += gradient
                elif gradient is not None:
                    sums[name] = gradient.float().contiguous() if summed else gradient
        return {
            name: sums[name] if name in sums else torch.zeros_like(leaf, dtype=torch.float32)
            for name, leaf in parameters.items()
        }
