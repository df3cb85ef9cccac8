"""One linear in training: the codes and scales of this process's share of its groups."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.quant.grid import Grid, QuantizedWeight, storable_scales
from gsqflow.quant.lion import RelativeParameter
from gsqflow.quant.sampler import FusedCodes, GumbelCodes, PlainCodes
from gsqflow.quant.step import Step
from gsqflow.quant.team import ALONE, Team


@dataclass(frozen=True)
class LinearStart:
    """What training needs to know of a linear besides its codes and scales."""

    unrounded: Tensor
    grid: Grid
    logit_rate: float
    scale_rate: float


@dataclass(frozen=True)
class Engine:
    """How steps are computed."""

    fused: bool = False
    graphs: bool = False  # where the rest allows them
    state: torch.dtype = torch.float32  # of logits and their momenta
    weights: torch.dtype = torch.float32  # of the sampled weights
    team: Team = ALONE


class TrainedLinear:
    def __init__(
        self, start: QuantizedWeight, linear: LinearStart, engine: Engine, first: int
    ) -> None:
        self._start, self._engine, self._team = start, engine, engine.team
        self._logit_rate, self._scale_rate = linear.logit_rate, linear.scale_rate
        self._groups = start.scales.numel()
        self._own = own = engine.team.share(self._groups)
        codes, unrounded = (
            each.reshape(self._groups, -1) for each in (start.codes, linear.unrounded)
        )
        self._size = codes.shape[1]
        kind: type[GumbelCodes] = FusedCodes if engine.fused else PlainCodes
        self._codes = kind(codes, unrounded, linear.grid, own, engine.state, first)
        self._scales = RelativeParameter(start.scales.flatten()[own.start : own.stop])

    def sample(self, step: Step) -> Tensor:
        self._drawn_scales = self._scales.value
        own = self._codes.sample(self._drawn_scales, step, self._engine.weights)
        return self._team.gather(own, self._groups).view(self._start.codes.shape)

    def update(self, gradient: Tensor, step: Step, rate_share: float | Tensor) -> None:
        own = self._team.sum_shares(gradient.reshape(self._groups, -1))
        by_scale = self._codes.update(own, self._drawn_scales, step, self._logit_rate)
        self._scales.update(by_scale, rate_share * self._scale_rate)

    def result(self) -> QuantizedWeight:
        codes, scales = (
            self._team.gather(x, self._groups) for x in (self._codes.hard(), self._scales.value)
        )
        scales = storable_scales(scales, self._start.scales.dtype)
        return QuantizedWeight(codes.view_as(self._start.codes), scales.view_as(self._start.scales))

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the whole linear's state, which reads the same whatever the team's size."""
        for name, tensor in self._by_group().items():
            whole = self._team.gather(tensor, self._groups)
            is_scale = whole.ndim == 1
            yield (
                name,
                whole.view_as(self._start.scales) if is_scale else whole.transpose(0, 1).flatten(1),
            )

    def restore(self, state: dict[str, Tensor], prefix: str) -> None:
        for name, tensor in self._by_group().items():
            saved = state[prefix + name]
            is_scale = tensor.ndim == 1
            whole = (
                saved.flatten()
                if is_scale
                else saved.unflatten(1, (-1, self._size)).transpose(0, 1)
            )
            tensor.copy_(whole[self._own.start : self._own.stop])

    def _by_group(self) -> dict[str, Tensor]:
        """Return views of the state with groups first."""
        planes = {"logits": self._codes.logits, "logit_momentum": self._codes.momentum}
        shape = len(self._own), self._size
        return {name: each.unflatten(1, shape).transpose(0, 1) for name, each in planes.items()} | {
            "change": self._scales.change,
            "momentum": self._scales.momentum,
        }
