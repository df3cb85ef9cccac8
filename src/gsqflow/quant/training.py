"""Joint training of one block's codes, scales and norm weights."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.lion import RelativeParameter
from gsqflow.quant.replay import Replayed
from gsqflow.quant.step import Schedule, Step
from gsqflow.quant.trained_linear import Engine, LinearStart, TrainedLinear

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


def _terms(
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
def mean_loss(objective: Objective, block: QuantizedBlock, sequences: Sequence[int]) -> float:
    parameters = block.parameters()
    on_device = torch.tensor(sequences, device=next(iter(parameters.values())).device)
    return sum(map(float, _terms(objective, parameters, sequences, on_device, len(sequences))))


class BlockTrainer:
    """With a team, each process takes a share of the batch, and holds a share of the state."""

    def __init__(
        self,
        start: QuantizedBlock,
        linears: dict[str, LinearStart],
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
        self._norms = {name: RelativeParameter(norm) for name, norm in start.norms.items()}
        device = next(iter(start.linears.values())).codes.device
        self._step = Step(schedule, engine.team, device)
        self._loss = torch.zeros((), device=device)
        self.losses = torch.zeros(schedule.steps, device=device)
        self.steps_done = 0
        replayable = (
            engine.graphs and engine.fused and objective.is_static and engine.team.size == 1
        )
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
        for name, linear in self._linears.items():
            for part, tensor in linear.state():
                if self._engine.team.leads:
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
        self.steps_done = int(state["steps_done"])
        self._announce()

    def _announce(self) -> None:
        limit, coming = self._objective.micro_batch, self._step.batches[self.steps_done :]
        self._objective.expect(
            batch[part] for batch in coming for part in micro_batches(len(batch), limit)
        )

    def _compute(self) -> None:
        step, team = self._step, self._engine.team
        parameters = {f"{name}.weight": each.sample(step) for name, each in self._linears.items()}
        parameters |= {name: norm.value for name, norm in self._norms.items()}
        gradients = self._gradients(parameters)
        # A recorded step would keep a plain number for ever.
        rate_share = step.values[2] if self._engine.fused else step.rate_share
        for name, linear in self._linears.items():
            linear.update(gradients.pop(f"{name}.weight"), step, rate_share)
        for name, norm in self._norms.items():
            norm.update(team.sum(gradients[name]), rate_share * self._schedule.norm_rate)
        team.sum(self._loss)

    def _gradients(self, parameters: Parameters) -> Parameters:
        step, leaves = self._step, [each.requires_grad_() for each in parameters.values()]
        # A sum is taken in float32. A lone gradient can stay in the weights' type.
        summed = len(step.batch) > self._objective.micro_batch or self._engine.team.size > 1
        sums: Parameters = {}
        self._loss.zero_()
        for term in _terms(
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
