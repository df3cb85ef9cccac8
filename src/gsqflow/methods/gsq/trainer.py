"""Joint training of one block's codes, scales and norm weights."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.log import logger
from gsqflow.methods.gsq.step import Step
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit, TrainedLinear
from gsqflow.models.block import Parameters
from gsqflow.training.cuda_graph import Replayed
from gsqflow.training.lion import LionParameter
from gsqflow.training.objectives.base import Objective, announce, loss_terms, mean_loss
from gsqflow.training.schedule import Schedule
from gsqflow.training.state import Shard, TrainState


def _sum_of_squares(tensors: Iterable[Tensor]) -> Any:
    return sum(torch.linalg.vector_norm(tensor, dtype=torch.float32) ** 2 for tensor in tensors)


class BlockTrainer:
    """Trains a block. Each process takes a part of the batch, and holds a shard of the state."""

    def __init__(
        self,
        initial: QuantizedBlock[QuantizedWeight],
        linears: dict[str, LinearInit],
        objective: Objective,
        schedule: Schedule,
        engine: Engine,
    ) -> None:
        self._initial, self._objective = initial, objective
        self._gumbel, self._engine = schedule.gumbel, engine
        # The kernels draw a weight's noise by its number within the block.
        firsts = accumulate((w.codes.numel() for w in initial.linears.values()), initial=0)
        self._linears = {
            name: TrainedLinear(weight, linears[name], engine, first)
            for (name, weight), first in zip(initial.linears.items(), firsts, strict=False)
        }
        assert self._gumbel.scale_rate
        self._norm_lr = self._gumbel.scale_rate
        self._norms = {name: LionParameter(norm) for name, norm in initial.norms.items()}
        device = next(iter(initial.linears.values())).codes.device
        self._step = Step(schedule, engine.process_group, device)
        self._loss = torch.zeros((), device=device)
        self._grad_norms = {n: torch.zeros_like(norm.change) for n, norm in self._norms.items()}

        tensors: dict[str, Tensor | Shard] = {}
        for name, linear in self._linears.items():
            tensors |= {f"{name}.{part}": shard for part, shard in linear.state().items()}
        for name, norm in self._norms.items():
            tensors |= {f"{name}.change": norm.change, f"{name}.momentum": norm.momentum}
        validations = torch.zeros(0, 3)  # a step's number, and its soft and hard loss
        self.state = TrainState(
            tensors, self._gumbel.steps, validations, device, engine.process_group
        )

        alone = engine.process_group.size == 1
        replayable = engine.graphs and engine.fused and objective.is_static and alone
        self._replayed = Replayed() if replayable else None
        kernels = "Triton kernels" if engine.fused else "plain PyTorch"
        logger.info("Training with %s and %s CUDA graph", kernels, "a" if replayable else "no")

    def begin(self) -> None:
        done = self.state.steps_done * self._gumbel.draws
        announce(self._objective, self._step.batches[done:])

    def step(self) -> None:
        """Launch the next step. Nothing here waits for the device."""
        self._loss.zero_()
        for draw in range(self._gumbel.draws):
            self._step.move_to(self.state.steps_done, draw)
            if self._replayed:
                self._replayed(self._compute)
            else:
                self._compute()
        if self._gumbel.draws > 1:
            self._apply()
        self.state.finish_step(self._engine.process_group.sum(self._loss))

    def validate(self, sequences: Sequence[int]) -> tuple[float, float]:
        """Record and return the losses of a soft draw and of the hard codes."""
        self._step.move_to(self.state.steps_done - 1)
        soft = mean_loss(self._objective, self._sample(), sequences)
        hard = mean_loss(self._objective, self.result().parameters(), sequences)
        self.state.add_validation(soft, hard)
        return soft, hard

    def result(self) -> QuantizedBlock[QuantizedWeight]:
        """Return the hard codes, with scales and norms rounded as they will be stored."""
        linears = {name: linear.result() for name, linear in self._linears.items()}
        norms = {
            name: self._norms[name].value.to(norm.dtype)
            for name, norm in self._initial.norms.items()
        }
        return QuantizedBlock(linears, norms)

    def _sample(self) -> Parameters:
        weights = {f"{n}.weight": linear.sample(self._step) for n, linear in self._linears.items()}
        return weights | {name: norm.value for name, norm in self._norms.items()}

    @property
    def _lr_fraction(self) -> float | Tensor:
        """The fraction of the learning rates. A CUDA graph would keep a plain number for ever."""
        return self._step.values[2] if self._engine.fused else self._step.lr_fraction

    def _compute(self) -> None:
        """Draw once. If that is the step's only draw, train on it, and otherwise add it up."""
        is_only_draw = self._gumbel.draws == 1
        for name, gradient in self._local_gradients():
            if name in self._norms and is_only_draw:
                self._norms[name].update(gradient, self._lr_fraction * self._norm_lr)
            elif name in self._norms:
                self._grad_norms[name] += gradient
            elif is_only_draw:
                self._linears[name].update(gradient, self._step, self._lr_fraction)
            else:
                self._linears[name].accumulate(gradient, self._step)

    def _apply(self) -> None:
        """Train on the sum of the step's draws."""
        for linear in self._linears.values():
            linear.apply(self._step)
        for name, gradient in self._grad_norms.items():
            self._norms[name].update(gradient, self._lr_fraction * self._norm_lr)
            gradient.zero_()

    def _local_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Draw weights, and yield the summed and clipped gradients for this process's shard."""
        process_group = self._engine.process_group
        gradients = self._gradients(self._sample())
        norms = {name: process_group.sum(gradients.pop(name)) for name in self._norms}
        # Lazily, so that each whole gradient is freed before the next is reduced.
        shards = (
            (name, linear.reduce_scatter(gradients.pop(f"{name}.weight")))
            for name, linear in self._linears.items()
        )
        if self._gumbel.clip is None:
            yield from chain(shards, norms.items())
            return
        linears = dict(shards)
        squared_norm = process_group.sum(_sum_of_squares(linears.values()))
        squared_norm = squared_norm + _sum_of_squares(norms.values())
        # A draw's gradient is its part of the batch's mean, so the limit is divided too.
        factor = (self._gumbel.clip / self._gumbel.draws / squared_norm.sqrt()).clamp_max(1)
        yield from ((name, gradient * factor) for name, gradient in (linears | norms).items())

    def _gradients(self, parameters: Parameters) -> Parameters:
        """Return the gradient of this process's part of the loss, one micro-batch at a time."""
        step = self._step
        leaves = [parameter.requires_grad_() for parameter in parameters.values()]
        # A sum is taken in float32. A lone gradient can stay in the weights' type.
        summed = (
            len(step.batch) > self._objective.micro_batch or self._engine.process_group.size > 1
        )
        sums: Parameters = {}
        for term in loss_terms(
            self._objective, parameters, step.batch, step.batch_on_device, self._gumbel.batch
        ):
            self._loss += term.detach()
            if not term.requires_grad:  # no token was routed to these experts
                continue
            gradients = torch.autograd.grad(term, leaves, allow_unused=True)
            for name, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None and name in sums:
                    sums[name] += gradient
                elif gradient is not None:
                    sums[name] = gradient.float().contiguous() if summed else gradient
            del gradients  # or they would last through the next pass
        return {
            name: sums[name] if name in sums else torch.zeros_like(leaf, dtype=torch.float32)
            for name, leaf in parameters.items()
        }
