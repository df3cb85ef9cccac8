"""Joint training of one block's codes, scales and norm weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.grid import Grid, QuantizedWeight, scale_groups, storable_scales
from gsqflow.quant.lion import RelativeParameter
from gsqflow.quant.sampler import GumbelCodes, GumbelNoise
from gsqflow.seeds import derive_seed

FINAL_RATE_SHARE = 0.1

# Given stand-in parameters and sequence numbers, yields terms that add up to their mean loss.
Objective = Callable[[dict[str, Tensor], Sequence[int]], Iterable[Tensor]]


@dataclass(frozen=True)
class LinearStart:
    """What training needs to know of a linear besides its codes and scales."""

    unrounded: Tensor
    grid: Grid
    logit_rate: float
    scale_rate: float


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    norm_rate: float
    kappa: tuple[float, float]
    tau: tuple[float, float]

    def at(self, step: int) -> tuple[float, float, float]:
        """Return kappa, tau and the share of the full rates."""
        done = step / max(1, self.steps - 1)
        kappa, tau = (start + (end - start) * done for start, end in (self.kappa, self.tau))
        cosine = (1 + math.cos(math.pi * done)) / 2
        return kappa, tau, FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine


def batch_at(step: int, batch: int, sequences: int, seed: int) -> list[int]:
    """Return a step's sequences. Each epoch is a fresh shuffle, found from the step alone."""
    first_epoch, offset = divmod(step * batch, sequences)
    epochs = range(first_epoch, first_epoch + math.ceil((offset + batch) / sequences))
    orders = [
        np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(sequences)
        for epoch in epochs
    ]
    return np.concatenate(orders)[offset : offset + batch].tolist()


@torch.no_grad()
def mean_loss(objective: Objective, block: QuantizedBlock, sequences: Sequence[int]) -> float:
    return sum(float(term) for term in objective(block.parameters(), sequences))


class BlockTrainer:
    def __init__(
        self,
        start: QuantizedBlock,
        linears: dict[str, LinearStart],
        schedule: Schedule,
        seed: int,
    ) -> None:
        self._start, self._schedule, self._seed = start, schedule, seed
        self._rates = {name: (each.logit_rate, each.scale_rate) for name, each in linears.items()}
        self._codes = {
            name: GumbelCodes(weight.codes, linears[name].unrounded, linears[name].grid)
            for name, weight in start.linears.items()
        }
        self._scales = {name: RelativeParameter(w.scales) for name, w in start.linears.items()}
        self._norms = {name: RelativeParameter(norm) for name, norm in start.norms.items()}
        self._device = next(iter(start.linears.values())).codes.device
        self.losses = torch.zeros(schedule.steps, device=self._device)
        self.steps_done = 0

    def step(self, objective: Objective, sequences: int) -> float:
        """Take the next step on the first `sequences` sequences, and return its loss."""
        step = self.steps_done
        kappa, tau, rate_share = self._schedule.at(step)
        noise = GumbelNoise(derive_seed(self._seed, "noise", step), self._device)
        soft = {name: codes.sample(noise, kappa, tau) for name, codes in self._codes.items()}
        scales = {name: scale.value for name, scale in self._scales.items()}
        parameters = {f"{name}.weight": scale_groups(soft[name], scales[name]) for name in soft}
        parameters |= {name: norm.value for name, norm in self._norms.items()}
        for parameter in parameters.values():
            parameter.requires_grad_()

        batch = batch_at(step, self._schedule.batch, sequences, self._seed)
        for term in objective(parameters, batch):
            term.backward()
            self.losses[step] += term.detach()

        for name, codes in self._codes.items():
            gradient = _gradient(parameters[f"{name}.weight"])
            logit_rate, scale_rate = (rate_share * rate for rate in self._rates[name])
            codes.update(scale_groups(gradient, scales[name]), logit_rate)
            by_scale = soft[name].mul_(gradient).view(*scales[name].shape, -1).sum(-1)
            self._scales[name].update(by_scale, scale_rate)
        for name, norm in self._norms.items():
            norm.update(_gradient(parameters[name]), rate_share * self._schedule.norm_rate)
        self.steps_done += 1
        return float(self.losses[step])

    def result(self) -> QuantizedBlock:
        """Return the hard codes, with scales and norms rounded as they will be stored."""
        linears = {
            name: QuantizedWeight(
                self._codes[name].hard(),
                storable_scales(self._scales[name].value, weight.scales.dtype),
            )
            for name, weight in self._start.linears.items()
        }
        norms = {
            name: self._norms[name].value.to(norm.dtype) for name, norm in self._start.norms.items()
        }
        return QuantizedBlock(linears, norms)

    def state(self) -> dict[str, Tensor]:
        """Return all that a step changes. Noise, data order and rates follow from the step."""
        state = {"steps_done": torch.tensor(self.steps_done), "losses": self.losses}
        for name, codes in self._codes.items():
            state |= {f"{name}.logits": codes.logits, f"{name}.logit_momentum": codes.momentum}
        for name, relative in (self._scales | self._norms).items():
            state |= {f"{name}.change": relative.change, f"{name}.momentum": relative.momentum}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.steps_done = int(state["steps_done"])


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
