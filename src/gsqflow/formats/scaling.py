"""How a GGUF type stores the step and the minimum of each sub-block, and how they are fitted.

Sub-blocks are `[sets, weights, rows]` here, and the sub-blocks of a set share their importance.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gsqflow.formats.chunks import tiles
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.grid import Grid
from gsqflow.formats.weight import QuantizedWeight, storable_scales

NEARLY_ZERO = 1e-12  # stands for a step of zero, and leaves squared quotients finite
# How far beyond an end of the grid the outermost weight may lie, in steps between codes.
OVERHANGS = (-0.9, -0.6, -0.35, -0.15, 0.0, 0.15, 0.3, 0.5, 0.7, 0.95, 1.25, 1.6)
TWO_ENDED_OVERHANGS = (-0.3, 0.0, 0.25, 0.55, 0.9)
# A codebook's step, as a multiple of the one that gives its entries the weights' mean square.
CODEBOOK_FACTORS = (0.85, 1.0, 1.15, 1.35, 1.6)
CODEBOOK_HEADROOM = 1.25  # the factor that a block's largest multiplier leaves room for


@dataclass(frozen=True)
class Multipliers:
    """The values `first + step * n`, of which a file stores `n`."""

    count: int
    first: float = 0
    step: float = 1

    @property
    def extreme(self) -> float:
        return max(self.first, self.first + self.step * (self.count - 1), key=abs)

    def places(self, values: Tensor) -> Tensor:
        return ((values.float() - self.first) / self.step).round().clamp(0, self.count - 1).long()

    def at(self, places: Tensor) -> Tensor:
        whole = isinstance(self.first, int) and isinstance(self.step, int)
        return (places.float() * self.step + self.first).to(torch.int8 if whole else torch.float16)

    def nearest(self, values: Tensor) -> Tensor:
        return self.at(self.places(values))


@dataclass(frozen=True)
class Scaling:
    sub_block: int = 32
    multipliers: Multipliers | None = None  # without them, a sub-block is a whole block
    minimums: bool = False  # with multipliers, these take the same values
    lifts: tuple[float, ...] = ()  # of which each sub-block has one

    def block_scales(
        self, grid: Grid, values: Tensor, importance: Tensor, per_block: int
    ) -> Tensor:
        """Return the `[sets, 2, rows]` scale and minimum's scale of each sub-block's block.

        They leave room for the block's largest sub-block, and are settled before any is fitted.
        """
        nominal = torch.cat(self._nominal(grid, values, importance), 1)
        by_block = nominal.unflatten(0, (-1, per_block))
        largest = by_block.gather(1, by_block.abs().argmax(1, keepdim=True))
        scales = largest / (self.multipliers.extreme if self.multipliers else 1)
        return storable_scales(scales, torch.float16).expand_as(by_block).flatten(0, 1)

    def fit(
        self, grid: Grid, values: Tensor, importance: Tensor, scales: Tensor, fused: bool = False
    ) -> QuantizedWeight:
        """Return the best `[sets, 1, rows]` parts under these `block_scales`."""
        trials = self._stored(grid, *self._trials(grid, values, importance), scales)
        steps, offsets = divisors(trials.fine_scales), trials.offsets
        errors = torch.empty_like(steps)
        for some, rows in tiles(len(values), values.shape[2], values.device, steps.shape[1] * 8):
            own = values[some, None, :, rows]
            own = own if offsets is None else own - offsets[some, :, None, rows]
            own = own / steps[some, :, None, rows]
            errors[some, :, rows] = grid.errors(own, importance[some, None], fused)
        best = errors.mul_(steps.square()).min(1, keepdim=True).indices
        return trials.map(lambda part: part.gather(1, best))

    def _nominal(self, grid: Grid, values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Return about the largest step and minimum that each sub-block may want."""
        if isinstance(grid, Codebook):
            step = CODEBOOK_HEADROOM * _typical_step(grid, values, importance)
            return step, torch.zeros_like(step)
        low, high = self._ends(values)
        if self.minimums:
            return (high - low) / (grid.high - grid.low), -low
        return torch.where(high > -low, high, low) / grid.low, torch.zeros_like(low)

    def _trials(self, grid: Grid, values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[sets, trials, rows]` steps and minimums."""

        def along_trials(numbers: tuple[float, ...]) -> Tensor:
            return values.new_tensor(numbers).unsqueeze(1)

        if isinstance(grid, Codebook):
            steps = _typical_step(grid, values, importance) * along_trials(CODEBOOK_FACTORS)
            steps = steps.repeat(1, len(self.lifts) or 1, 1)
            return steps, torch.zeros_like(steps)
        low, high = self._ends(values)
        if self.minimums:
            overhangs = along_trials(TWO_ENDED_OVERHANGS)
            below, above = torch.cartesian_prod(*[overhangs[:, 0]] * 2).T.unsqueeze(-1)
            steps = (high - low) / (grid.high - grid.low + below + above)
            return steps, -low - below * steps
        # Where a grid is lopsided, the outermost weight may go to either of its ends.
        outermost = torch.where(high > -low, high, low)
        overhangs = grid.spacing * along_trials(OVERHANGS)
        ends = [grid.low - overhangs] + [grid.high + overhangs] * (not grid.is_symmetric)
        steps = outermost / torch.cat(ends)
        return steps, torch.zeros_like(steps)

    def _ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """A multiplier has no sign, so the minimum that it gives can't be above zero."""
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        return low.clamp_max(0) if self.multipliers else low, high

    def _stored(self, grid: Grid, steps: Tensor, floors: Tensor, scales: Tensor) -> QuantizedWeight:
        """Round trials to what the type holds. Each is a block of its own, with a dummy code."""
        codes = torch.zeros_like(steps, dtype=torch.int8)
        if multipliers := self.multipliers:
            scale, min_scale = (each.expand_as(steps) for each in scales.split(1, 1))
            stored = QuantizedWeight(codes, scale, multipliers.nearest(steps / scale))
            minimums = {"mins": multipliers.nearest(floors / min_scale), "min_scales": min_scale}
        else:
            stored = QuantizedWeight(codes, storable_scales(steps, torch.float16))
            minimums = {"min_scales": storable_scales(floors, torch.float16)}
        if self.minimums:
            return replace(stored, **minimums, lift=torch.tensor(-grid.low, device=steps.device))
        if self.lifts:
            lifts = steps.new_tensor(self.lifts).repeat_interleave(len(CODEBOOK_FACTORS))
            return replace(stored, lift=lifts.half().unsqueeze(1).expand_as(steps))
        return stored


def divisors(steps: Tensor) -> Tensor:
    return torch.where(steps == 0, NEARLY_ZERO, steps)


def _typical_step(grid: Codebook, values: Tensor, importance: Tensor) -> Tensor:
    shares = (importance / importance.sum(1, keepdim=True)).unsqueeze(-1)
    return (values.square() * shares).sum(1, keepdim=True).sqrt() / grid.root_mean_square
