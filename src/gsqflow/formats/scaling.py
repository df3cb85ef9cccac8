"""How a format stores the step and the minimum of each sub-block, and how they are fitted.

In GGUF's words, a block has a float `d`, and in some types a `dmin`. A sub-block's step between
codes is `d` times its small integer scale, and its minimum is `dmin` times its min.

Sub-blocks are `[sets, weights, rows]` here, and the sub-blocks of a set share their importance.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.grid import Grid
from gsqflow.formats.weight import QuantizedWeight, storable_scales

NEARLY_ZERO = 1e-14  # stands for a step of zero, and leaves squared quotients finite
# How far beyond an end of the grid the outermost weight may lie, in steps between codes.
OVERHANGS = (-0.9, -0.6, -0.35, -0.15, 0.0, 0.15, 0.3, 0.5, 0.7, 0.95, 1.25, 1.6)
TWO_ENDED_OVERHANGS = (-0.3, 0.0, 0.25, 0.55, 0.9)
# A codebook's step, as a multiple of the typical one.
CODEBOOK_FACTORS = (0.83, 0.91, 1.0, 1.1, 1.21)
CODEBOOK_HEADROOM = 1.15  # the factor that a block's largest sub-scale leaves room for
# The power of the importance in a typical step. At 1, a few columns would have the others clipped.
IMPORTANCE_POWER = 0.6
# A column that matters so many times as much as all others of its sub-block together is worth
# giving them up for. The neuron that makes an attention sink is one. Its trials cover all steps.
DOMINANCE = 8
DOMINATED_FACTORS = (1.0, 1.5, 0.67, 0.45, 0.3, 0.2, 0.13, 0.08, 0.03)


@dataclass(frozen=True)
class SubScales:
    """What a sub-block's scale or min can be: `first + step * n`, of which a file stores `n`."""

    count: int
    first: float = 0
    step: float = 1

    @property
    def extreme(self) -> float:
        return max(self.first, self.first + self.step * (self.count - 1), key=abs)

    @property
    def dtype(self) -> torch.dtype:
        whole = isinstance(self.first, int) and isinstance(self.step, int)
        return torch.int8 if whole else torch.float16

    def indices(self, values: Tensor) -> Tensor:
        return self._round(values.float() - self.first).long()

    def at(self, indices: Tensor) -> Tensor:
        return (indices.float() * self.step + self.first).to(self.dtype)

    def nearest(self, values: Tensor) -> Tensor:
        """Round float32 `values` in place."""
        return self._round(values.sub_(self.first)).mul_(self.step).add_(self.first)

    def _round(self, above_first: Tensor) -> Tensor:
        return above_first.mul_(1 / self.step).round_().clamp_(0, self.count - 1)


@dataclass(frozen=True)
class Scaling:
    sub_block: int = 32
    sub_scales: SubScales | None = None  # without them, a sub-block is a whole block
    minimums: bool = False  # with sub-scales, each sub-block has a min of the same range
    code_offsets: tuple[float, ...] = ()  # of which each sub-block adds one to its codes
    stretch: float = 1.0  # of a codebook's typical step, found by trial on real weights
    dtype: torch.dtype = torch.float16  # of `d` and `dmin`

    def block_scales(
        self, grid: Grid, values: Tensor, importance: Tensor, per_block: int
    ) -> Tensor:
        """Return the `[sets, 2, rows]` `d` and `dmin` of each sub-block's block.

        They leave room for the block's largest sub-block, and are settled before any is fitted.
        """
        nominal = torch.cat(self._nominal(grid, values, importance), 1)
        by_block = nominal.unflatten(0, (-1, per_block))
        low, high = by_block.amin(1, keepdim=True), by_block.amax(1, keepdim=True)
        largest = torch.where(high > -low, high, low)
        scales = largest / (self.sub_scales.extreme if self.sub_scales else 1)
        return storable_scales(scales, self.dtype).expand_as(by_block).flatten(0, 1)

    def fit(
        self,
        grid: Grid,
        values: Tensor,
        importance: Tensor,
        d_and_dmin: Tensor,
        fused: bool = False,
    ) -> QuantizedWeight:
        """Return the best `[sets, 1, rows]` parts under the result of `block_scales`."""

        def best_of(sets: slice | Tensor, wide: bool) -> QuantizedWeight:
            sub_blocks = values[sets], importance[sets]
            trials = self.trials(grid, *sub_blocks, d_and_dmin[sets], wide)
            steps = divisors(trials.fine_scales)
            return self.chosen(trials, grid.best_trials(*sub_blocks, steps, trials.offsets, fused))

        fitted, dominated = best_of(slice(None), wide=False), is_dominated(importance)
        if dominated.any():
            for name, part in best_of(dominated, wide=True).parts().items():
                if part.ndim:
                    fitted.parts()[name][dominated] = part
        return fitted

    def trials(
        self, grid: Grid, values: Tensor, importance: Tensor, d_and_dmin: Tensor, wide: bool
    ) -> QuantizedWeight:
        """Return the `[sets, trials, rows]` parts to choose among, as the type can hold them.

        Each is a block of its own, with a dummy code. They are in float32 until they are `chosen`.
        A `wide` choice is for sub-blocks that `is_dominated` marks.
        """
        steps, minimums = self._wanted(grid, values, importance)
        if wide:
            steps, minimums = _widened(steps), None if minimums is None else _widened(minimums)
        codes = steps.new_zeros((), dtype=torch.int8).expand_as(steps)
        d, dmin = (part.expand_as(steps) for part in d_and_dmin.float().split(1, 1))
        if self.sub_scales:
            trials = QuantizedWeight(codes, d, self.sub_scales.nearest(steps.div_(d)))
        else:
            trials = QuantizedWeight(codes, storable_scales(steps, self.dtype).float())
        if minimums is not None:
            trials = replace(trials, lift=torch.tensor(-grid.low, device=steps.device))
            if not self.sub_scales:
                return replace(trials, min_scales=storable_scales(minimums, self.dtype).float())
            mins = self.sub_scales.nearest(minimums.div_(dmin))
            return replace(trials, mins=mins, min_scales=dmin)
        if self.code_offsets:
            offsets = steps.new_tensor(self.code_offsets).repeat_interleave(len(CODEBOOK_FACTORS))
            offsets = offsets.repeat(steps.shape[1] // len(offsets))
            return replace(trials, lift=offsets.unsqueeze(1).expand_as(steps))
        return trials

    def chosen(self, trials: QuantizedWeight, best: Tensor) -> QuantizedWeight:
        """Return the trials that have these `[sets, 1, rows]` numbers, in their stored types."""
        types = {"codes": torch.int8, "lift": torch.float16}
        if self.sub_scales:
            types |= dict.fromkeys(("multipliers", "mins"), self.sub_scales.dtype)
        parts = {
            name: part.gather(1, best).to(types.get(name, self.dtype)) if part.ndim else part
            for name, part in trials.parts().items()
        }
        return QuantizedWeight(**parts)

    def _nominal(self, grid: Grid, values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Return about the largest step and minimum that each sub-block may want."""
        if isinstance(grid, Codebook):
            step = CODEBOOK_HEADROOM * self._typical_step(grid, values, importance)
            return step, torch.zeros_like(step)
        low, high = self._ends(values)
        if self.minimums:
            return (high - low) / (grid.high - grid.low), -low
        return torch.where(high > -low, high, low) / grid.low, torch.zeros_like(low)

    def _wanted(
        self, grid: Grid, values: Tensor, importance: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return `[sets, trials, rows]` steps, and minimums if the type has them."""

        def along_trials(numbers: tuple[float, ...]) -> Tensor:
            return values.new_tensor(numbers).unsqueeze(1)

        if isinstance(grid, Codebook):
            steps = self._typical_step(grid, values, importance) * along_trials(CODEBOOK_FACTORS)
            return steps.repeat(1, len(self.code_offsets) or 1, 1), None
        low, high = self._ends(values)
        if self.minimums:
            overhangs = along_trials(TWO_ENDED_OVERHANGS)
            below, above = torch.cartesian_prod(*[overhangs[:, 0]] * 2).T.unsqueeze(-1)
            steps = (high - low) / (grid.high - grid.low + below + above)
            return steps, torch.addcmul(-low, below, steps, value=-1)
        # Where a grid is lopsided, the outermost weight may go to either of its ends.
        outermost = torch.where(high > -low, high, low)
        overhangs = grid.spacing * along_trials(OVERHANGS)
        ends = [grid.low - overhangs] + [grid.high + overhangs] * (not grid.is_symmetric)
        return outermost / torch.cat(ends), None

    def _typical_step(self, grid: Codebook, values: Tensor, importance: Tensor) -> Tensor:
        """Return about the step that gives the entries the weights' mean fourth power.

        That heeds the largest weights, which a step from the mean square would often clip.
        """
        fractions = importance**IMPORTANCE_POWER
        fractions *= (self.stretch / grid.typical_code) ** 4 / fractions.sum(1, keepdim=True)
        return fractions.unsqueeze(1).bmm(values.square().square_()).sqrt_().sqrt_()

    def _ends(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and highest values. An unsigned min can't put the lowest above zero."""
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        return low.clamp_max(0) if self.sub_scales else low, high


def is_dominated(importance: Tensor) -> Tensor:
    """Mark the sub-blocks of `[..., weights]` in which one column is nearly all that matters."""
    largest = importance.amax(-1)
    return largest > DOMINANCE * (importance.sum(-1) - largest)


def _widened(trials: Tensor) -> Tensor:
    return torch.cat([trials * factor for factor in DOMINATED_FACTORS], 1)


def divisors(steps: Tensor) -> Tensor:
    """Return steps that can be divided by."""
    return steps + NEARLY_ZERO  # far quicker than a comparison
