"""One linear in training: the codes and scales of this process's share of its groups."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import torch
from torch import Tensor

from gsqflow.formats.grid import Grid, Listed, Pair, Spaced, Unrounded
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.methods.gsq.listed import FusedListedCodes, ListedCodes
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.pair import PairCodes
from gsqflow.methods.gsq.sampler import FusedCodes, GumbelCodes, Place, PlainCodes
from gsqflow.methods.gsq.step import Step
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup
from gsqflow.training.lion import LionParameter
from gsqflow.training.state import Shard

FACTOR_NUMBERS = 1 << 50  # keeps the noise of a weight's factors apart
# By the kind of candidates: in PyTorch, and in kernels.
SAMPLERS: dict[type, tuple[type[GumbelCodes], type[GumbelCodes]]] = {
    Spaced: (PlainCodes, FusedCodes),
    Pair: (PairCodes, FusedCodes),
    Listed: (ListedCodes, FusedListedCodes),
}


@dataclass(frozen=True)
class LinearInit:
    """What training needs to know of a linear besides its codes and scales."""

    unrounded: Unrounded
    grid: Grid
    logit_rate: float
    scale_rate: float
    prior: Prior = field(default_factory=Prior)
    relative: bool = True  # whether a scale's steps are in proportion to it
    signed: bool = True  # whether a scale may be negative
    minimums_follow: bool = False  # whether a block's minimums grow and shrink with its scale


@dataclass(frozen=True)
class Engine:
    """How steps are computed."""

    fused: bool = False
    graphs: bool = False  # where the rest allows them
    state: torch.dtype = torch.float32  # of logits and their momenta
    weights: torch.dtype = torch.float32  # of the sampled weights
    process_group: ProcessGroup = SINGLE_PROCESS


@dataclass(frozen=True)
class _GroupShard:
    """One process's groups of a tensor of the state."""

    own: Tensor  # a view of `[planes, own groups, values]`
    shape: tuple[int, ...]  # of the whole, in a checkpoint
    process_group: ProcessGroup
    groups: int
    mirrored: bool = False  # whether `own` is the second of two opposite planes

    def gather(self) -> Tensor:
        whole = self.process_group.gather(self.own.transpose(0, 1), self.groups)
        whole = whole.transpose(0, 1).reshape(self.shape)
        return torch.cat([-whole, whole]) if self.mirrored else whole

    def restore(self, whole: Tensor) -> None:
        if self.mirrored:
            whole = (whole[1] - whole[0]) / 2
        share = self.process_group.share(self.groups)
        self.own.copy_(whole.reshape(len(self.own), self.groups, -1)[:, share.start : share.stop])


class TrainedLinear:
    def __init__(
        self, initial: QuantizedWeight, linear: LinearInit, engine: Engine, first: int
    ) -> None:
        self._initial, self._engine, self._process_group = initial, engine, engine.process_group
        self._logit_rate, self._scale_rate = linear.logit_rate, linear.scale_rate
        self._groups = initial.scales.numel()
        self._own = own = engine.process_group.share(self._groups)
        self._size = size = initial.codes.numel() // self._groups
        flat = slice(own.start * size, own.stop * size)
        choices = initial_logits(
            initial.codes, linear.unrounded, linear.grid, linear.prior, flat, engine.fused
        )
        kind = SAMPLERS[type(choices[0].candidates)][engine.fused]

        def by_group(part: Tensor | None) -> Tensor | None:
            if part is None:
                return None
            return part.reshape(self._groups, -1)[own.start : own.stop].float()

        self._multipliers, self._floors = by_group(initial.multipliers), by_group(initial.floors)
        self._lifts = None  # for each sub-block, if a code of zero stands for anything but zero
        if initial.offsets is not None:
            self._lifts = by_group(torch.zeros_like(initial.offsets) + initial.code_lift)
        self._follow = linear.minimums_follow and self._floors is not None
        self._fine_size = initial.codes.numel() // initial.fine_scales.numel()
        place = Place(self._fine_size, initial.codes.numel(), own.start * size)
        # The code is their product. There is one, or a mask and a sign.
        self._factors = [
            kind(logits, replace(place, first=first + n * FACTOR_NUMBERS), engine.state)
            for n, logits in enumerate(choices)
        ]
        scales = initial.scales.flatten()[own.start : own.stop]
        self._scales = LionParameter(scales, linear.relative, positive=not linear.signed)
        if self._follow and self._floors is not None:
            self._floors = self._floors / scales.unsqueeze(1)
        self._grad_scale = torch.zeros_like(self._scales.change)  # in place, as a graph needs

    def sample(self, step: Step) -> Tensor:
        scales = self._scales.value
        if self._multipliers is not None:
            scales = (scales.unsqueeze(1) * self._multipliers).flatten()
        self._drawn_scales = scales
        if len(self._factors) == 1:
            own = self._factors[0].sample(scales, step, self._engine.weights)
        else:
            ones = torch.ones_like(scales)
            self._soft = [each.sample(ones, step, torch.float32) for each in self._factors]
            own = (self._soft[0] * self._soft[1] * scales.unsqueeze(1)).to(self._engine.weights)
        if self._lifts is not None:
            offsets = self._lifts * scales.view_as(self._lifts)
            if self._floors is not None:
                factor = self._scales.value.unsqueeze(1) if self._follow else 1.0
                offsets = offsets - self._floors * factor
            own = (own + offsets.view(-1, 1)).to(own.dtype)
        return self._gathered(own)

    def own_share(self, gradient: Tensor) -> Tensor:
        """Return the gradient, summed over all processes, for this process's groups."""
        return self._process_group.sum_shares(gradient.reshape(self._groups, -1)).reshape(
            -1, self._fine_size
        )

    def update(self, own: Tensor, step: Step, rate_share: float | Tensor) -> None:
        """Take a step, given the gradient of its only draw."""
        # Every factor gives the same gradient by the scales.
        for factor, gradient in self._by_factor(own):
            grad_scale = factor.update(gradient, self._drawn_scales, step, self._logit_rate)
        self._scales.update(self._grad_stored_scale(grad_scale, own), rate_share * self._scale_rate)

    def accumulate(self, own: Tensor, step: Step) -> None:
        """Add the gradient of one of a step's draws."""
        for factor, gradient in self._by_factor(own):
            grad_scale = factor.accumulate(gradient, self._drawn_scales, step)
        self._grad_scale += self._grad_stored_scale(grad_scale, own)

    def apply(self, step: Step) -> None:
        """Take a step on the accumulated gradients."""
        for factor in self._factors:
            factor.apply(step, self._logit_rate)
        self._scales.update(self._grad_scale, step.rate_share * self._scale_rate)
        self._grad_scale.zero_()

    def result(self) -> QuantizedWeight:
        hard = reduce(torch.mul, (factor.hard() for factor in self._factors))
        scales = self._process_group.gather(self._scales.value, self._groups).view_as(
            self._initial.scales
        )
        scales = storable_scales(scales, self._initial.scales.dtype)
        result = replace(self._initial, codes=self._gathered(hard), scales=scales)
        if not self._follow or (min_scales := result.min_scales) is None:
            return result
        grown = min_scales.float() * (scales.float() / self._initial.scales.float())
        return replace(result, min_scales=storable_scales(grown, min_scales.dtype))

    def state(self) -> dict[str, Shard]:
        """Return what training changes, by the names that a checkpoint gives it."""
        shard = partial(_GroupShard, process_group=self._process_group, groups=self._groups)
        scales = {"change": self._scales.change, "momentum": self._scales.momentum}
        state: dict[str, Shard] = {
            name: shard(each.view(1, len(each), 1), self._initial.scales.shape)
            for name, each in scales.items()
        }
        for prefix, codes in zip(("", "sign_"), self._factors, strict=False):
            by_group = len(self._own), self._size // codes.vector
            # The kernels hold both planes, and either path may resume the other's checkpoint.
            mirrored = isinstance(codes, PairCodes)
            for name, planes in (("logits", codes.logits), ("logit_momentum", codes.momentum)):
                own = planes.unflatten(1, by_group)
                state[prefix + name] = shard(own, (len(planes), -1), mirrored=mirrored)
        return state

    def _gathered(self, own: Tensor) -> Tensor:
        whole = self._process_group.gather(own.view(-1, self._size), self._groups)
        return whole.view(self._initial.codes.shape)

    def _grad_stored_scale(self, grad_scale: Tensor, grad_weight: Tensor) -> Tensor:
        """A K-quant's multipliers stay as they are, which keeps its block structure exact."""
        if self._lifts is not None:
            grad_offsets = grad_weight.sum(-1)
            grad_scale = grad_scale + self._lifts.flatten() * grad_offsets
        if self._multipliers is not None:
            grad_scale = (grad_scale.view_as(self._multipliers) * self._multipliers).sum(-1)
        if self._follow and self._floors is not None:
            grad_scale = grad_scale - (grad_offsets.view_as(self._floors) * self._floors).sum(-1)
        return grad_scale

    def _by_factor(self, gradient: Tensor) -> Iterator[tuple[GumbelCodes, Tensor]]:
        if len(self._factors) == 1:
            yield self._factors[0], gradient
        else:
            yield from zip(self._factors, (gradient * x for x in self._soft[::-1]), strict=True)
