"""One linear in training, as in reference.py but quick, and sharded by groups over processes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import torch
from torch import Tensor

from gsqflow.formats.grid import Candidates, Grid, Listed, Pair, Unrounded
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.methods.gsq.listed import ListedCodes
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.pair import PairCodes
from gsqflow.methods.gsq.sampler import GumbelCodes, Place, PlainCodes
from gsqflow.methods.gsq.step import Step
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup
from gsqflow.training.lion import LionParameter
from gsqflow.training.state import Shard

FACTOR_NUMBERS = 1 << 50  # keeps the noise of a weight's factors apart
BIAS_STEP = 2.0  # in scales, so that at one rate it moves as far as a typical weight does


@dataclass(frozen=True)
class LinearInit:
    """What training needs to know of a linear besides its codes and scales."""

    unrounded: Unrounded
    grid: Grid
    logit_lr: float
    scale_lr: float
    prior: Prior = field(default_factory=Prior)
    relative: bool = True  # whether a scale's steps are in proportion to it
    signed: bool = True  # whether a scale may be negative
    biases: bool = False  # whether each group's bias is trained too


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

    local: Tensor  # a view of `[planes, local groups, values]`
    shape: tuple[int, ...]  # of the whole, in a checkpoint
    process_group: ProcessGroup
    groups: int
    mirrored: bool = False  # whether `local` is the second of two opposite planes

    def gather(self) -> Tensor:
        whole = self.process_group.gather(self.local.transpose(0, 1), self.groups)
        whole = whole.transpose(0, 1).reshape(self.shape)
        return torch.cat([-whole, whole]) if self.mirrored else whole

    def restore(self, whole: Tensor) -> None:
        if self.mirrored:
            whole = (whole[1] - whole[0]) / 2
        groups = self.process_group.share(self.groups)
        by_group = whole.reshape(len(self.local), self.groups, -1)
        self.local.copy_(by_group[:, groups.start : groups.stop])


def _sampler_for(candidates: Candidates, fused: bool) -> type[GumbelCodes]:
    if fused:
        from gsqflow.methods.gsq import kernels, listed_kernels  # late, since Triton may be absent

        is_listed = isinstance(candidates, Listed)
        return listed_kernels.FusedListedCodes if is_listed else kernels.FusedCodes
    if isinstance(candidates, Listed):
        return ListedCodes
    return PairCodes if isinstance(candidates, Pair) else PlainCodes


class TrainedLinear:
    """Trains the codes and each group's scale.

    In a GGUF type, a group is a block, whose sub-blocks have integer scales and minimums of their
    own. Those stay as they are, so both grow and shrink with the block's scale.
    So does a trained bias, which is then also shifted.
    """

    def __init__(
        self, initial: QuantizedWeight, linear: LinearInit, engine: Engine, first: int
    ) -> None:
        """`first` is the number of the matrix's first weight within the block, for its noise."""
        self._initial, self._engine, self._process_group = initial, engine, engine.process_group
        self._logit_lr, self._scale_lr = linear.logit_lr, linear.scale_lr
        self._groups = initial.scales.numel()
        self._group_size = initial.codes.numel() // self._groups
        self._sub_block_size = initial.codes.numel() // initial.fine_scales.numel()
        groups = engine.process_group.share(self._groups)
        self._local_groups = len(groups)
        weights = slice(groups.start * self._group_size, groups.stop * self._group_size)

        # A code is the product of its factors. It has one, unless it is a mask times a sign.
        factors = initial_logits(
            initial.codes, linear.unrounded, linear.grid, linear.prior, weights, engine.fused
        )
        sampler = _sampler_for(factors[0].candidates, engine.fused)
        place = Place(self._sub_block_size, initial.codes.numel(), weights.start)
        self._factors = [
            sampler(logits, replace(place, first=first + number * FACTOR_NUMBERS), engine.state)
            for number, logits in enumerate(factors)
        ]

        def local(tensor: Tensor) -> Tensor:
            return tensor.reshape(self._groups, -1)[groups.start : groups.stop].float()

        scales = initial.scales.flatten()[groups.start : groups.stop]
        self._scales = LionParameter(scales, linear.relative, positive=not linear.signed)
        self._grad_scale = torch.zeros_like(self._scales.change)  # added to in place, for a graph
        # A weight is `scale * (sub_scale * (code + code_offset) - minimum)`.
        self._sub_scales = self._code_offsets = self._minimums = None
        if initial.multipliers is not None:
            self._sub_scales = local(initial.multipliers)
        if initial.offsets is not None:
            self._code_offsets = local(torch.zeros_like(initial.offsets) + initial.code_offset)
        if initial.minimums is not None:
            self._minimums = local(initial.minimums) / scales.unsqueeze(1)
        self._shifts = None
        if linear.biases:
            steps = BIAS_STEP * scales.float().abs()
            self._shifts = LionParameter(torch.zeros_like(steps), linear.relative, magnitude=steps)
            self._grad_shift = torch.zeros_like(steps)

    def sample(self, step: Step) -> Tensor:
        """Draw the whole matrix's soft weights."""
        scales = self._scales.value
        if self._sub_scales is not None:
            scales = (scales.unsqueeze(1) * self._sub_scales).flatten()
        self._drawn_scales = scales
        if len(self._factors) == 1:
            weights = self._factors[0].sample(scales, step, self._engine.weights)
        else:
            ones = torch.ones_like(scales)
            self._soft = [factor.sample(ones, step, torch.float32) for factor in self._factors]
            weights = (self._soft[0] * self._soft[1] * scales.unsqueeze(1)).to(self._engine.weights)
        if self._code_offsets is not None:
            offsets = self._code_offsets * scales.view_as(self._code_offsets)
            if self._minimums is not None:
                offsets = offsets - self._minimums * self._scales.value.unsqueeze(1)
            if self._shifts:
                offsets = offsets + self._shifts.value.unsqueeze(1)
            weights = (weights + offsets.view(-1, 1)).to(weights.dtype)
        return self._all_gather(weights)

    def reduce_scatter(self, gradient: Tensor) -> Tensor:
        """Return the gradient, summed over all processes, for this process's groups."""
        local = self._process_group.sum_shares(gradient.reshape(self._groups, -1))
        return local.reshape(-1, self._sub_block_size)

    def update(self, gradient: Tensor, step: Step, lr_fraction: float | Tensor) -> None:
        """Take a step, given the gradient of its only draw, from `reduce_scatter`."""
        # Every factor gives the same gradient by the scales.
        for factor, grad_factor in self._by_factor(gradient):
            grad_scale = factor.update(grad_factor, self._drawn_scales, step, self._logit_lr)
        grad_scale = self._grad_group_scale(grad_scale, gradient)
        self._scales.update(grad_scale, lr_fraction * self._scale_lr)
        if self._shifts:
            self._shifts.update(gradient.sum(-1, dtype=torch.float32), lr_fraction * self._scale_lr)

    def accumulate(self, gradient: Tensor, step: Step) -> None:
        """Add the gradient of one of a step's draws."""
        for factor, grad_factor in self._by_factor(gradient):
            grad_scale = factor.accumulate(grad_factor, self._drawn_scales, step)
        self._grad_scale += self._grad_group_scale(grad_scale, gradient)
        if self._shifts:
            self._grad_shift += gradient.sum(-1, dtype=torch.float32)

    def apply(self, step: Step) -> None:
        """Take a step on the accumulated gradients."""
        for factor in self._factors:
            factor.apply(step, self._logit_lr)
        self._scales.update(self._grad_scale, step.lr_fraction * self._scale_lr)
        self._grad_scale.zero_()
        if self._shifts:
            self._shifts.update(self._grad_shift, step.lr_fraction * self._scale_lr)
            self._grad_shift.zero_()

    def result(self) -> QuantizedWeight:
        """Return the hard codes, and the scales as they are stored."""
        initial = self._initial
        codes = reduce(torch.mul, (factor.hard() for factor in self._factors))
        scales = self._process_group.gather(self._scales.value, self._groups)
        scales = storable_scales(scales.view_as(initial.scales), initial.scales.dtype)
        result = replace(initial, codes=self._all_gather(codes), scales=scales)
        if initial.min_scales is None:
            return result
        grown = initial.min_scales.float() * (scales.float() / initial.scales.float())
        if self._shifts:
            grown -= self._process_group.gather(self._shifts.value, self._groups).view_as(grown)
        return replace(result, min_scales=storable_scales(grown, initial.min_scales.dtype))

    def state(self) -> dict[str, Shard]:
        """Return what training changes, by the names that a checkpoint gives it."""
        shard = partial(_GroupShard, process_group=self._process_group, groups=self._groups)
        scales = {"change": self._scales.change, "momentum": self._scales.momentum}
        if self._shifts:
            scales |= {"shift": self._shifts.change, "shift_momentum": self._shifts.momentum}
        state: dict[str, Shard] = {
            name: shard(tensor.view(1, len(tensor), 1), self._initial.scales.shape)
            for name, tensor in scales.items()
        }
        for prefix, codes in zip(("", "sign_"), self._factors, strict=False):
            by_group = self._local_groups, self._group_size // codes.vector
            # The kernels hold both planes, and either path may resume the other's checkpoint.
            mirrored = isinstance(codes, PairCodes)
            for name, planes in (("logits", codes.logits), ("logit_momentum", codes.momentum)):
                local = planes.unflatten(1, by_group)
                state[prefix + name] = shard(local, (len(planes), -1), mirrored=mirrored)
        return state

    def _all_gather(self, local: Tensor) -> Tensor:
        whole = self._process_group.gather(local.view(-1, self._group_size), self._groups)
        return whole.view(self._initial.codes.shape)

    def _grad_group_scale(self, grad_scale: Tensor, grad_weight: Tensor) -> Tensor:
        """Backpropagate from the sub-blocks' scales and offsets to their group's scale."""
        if self._code_offsets is not None:
            grad_offsets = grad_weight.sum(-1)
            grad_scale = grad_scale + self._code_offsets.flatten() * grad_offsets
        if self._sub_scales is not None:
            grad_scale = (grad_scale.view_as(self._sub_scales) * self._sub_scales).sum(-1)
        if self._minimums is not None:
            by_minimums = grad_offsets.view_as(self._minimums) * self._minimums
            grad_scale = grad_scale - by_minimums.sum(-1)
        return grad_scale

    def _by_factor(self, gradient: Tensor) -> Iterator[tuple[GumbelCodes, Tensor]]:
        """Yield each factor with its gradient, by the product rule."""
        if len(self._factors) == 1:
            yield self._factors[0], gradient
        else:
            grad_factors = (gradient * other for other in reversed(self._soft))
            yield from zip(self._factors, grad_factors, strict=True)
