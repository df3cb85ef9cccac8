"""The logits that training starts from, and the codes that they stand for."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gsqflow.formats.grid import Candidates, Grid, Listed, Spaced, UniformGrid, Unrounded
from gsqflow.formats.widths import TERNARY, Shifts

NEARNESS_STRENGTH = 0.03
PAPER_STD, PAPER_STRENGTH, PAPER_FACTOR_STRENGTH = 0.01, 6, 3
MASK, SIGN = range(2), range(-1, 2, 2)


@dataclass(frozen=True)
class Prior:
    """Which candidates a weight has, and how their logits start."""

    random: bool = False  # the paper's; otherwise by nearness to the unrounded value
    shifts: Shifts = 1
    factored: bool = False  # a ternary code as a mask times a sign
    seed: int = 0


@dataclass(frozen=True)
class Logits:
    values: Tensor  # [candidates, vectors]; outside a codebook, each weight is a vector by itself
    candidates: Candidates


def initial_logits(
    matrix: Tensor, start: Unrounded, grid: Grid, prior: Prior, part: slice, fused: bool = False
) -> list[Logits]:
    """Return the factors whose product is the code, for a `part` of a matrix's flat codes."""
    count, codes = matrix.numel(), matrix.flatten()[part]
    unrounded = start.values.flatten()[part].float()
    generator = torch.Generator(codes.device).manual_seed(prior.seed)

    def normal(planes: int) -> Tensor:
        # Drawn for the whole matrix, so that a weight's doesn't depend on who holds it.
        draws = (
            torch.randn(count, generator=generator, device=codes.device) for _ in range(planes)
        )
        return torch.stack([draw[part][:: grid.vector] for draw in draws])

    def binary(choices: range, log_odds: Tensor, paper_prior: Tensor) -> Logits:
        """Return two opposite logits, which Lion keeps so: the paper's one with logistic noise."""
        logit = PAPER_STD * (normal(1)[0] + paper_prior) if prior.random else log_odds / 2
        return Logits(torch.stack([-logit, logit]), Spaced(choices))

    if grid == UniformGrid(1):
        return [binary(SIGN, NEARNESS_STRENGTH * unrounded, PAPER_STRENGTH * codes)]
    if grid == UniformGrid(TERNARY) and prior.factored:
        kept, signs = 2.0 * codes.abs() - 1, torch.where(unrounded < 0, -1.0, 1.0)
        mask_log_odds = NEARNESS_STRENGTH * (2 * unrounded.abs() - 1)
        return [
            binary(MASK, mask_log_odds, PAPER_FACTOR_STRENGTH * kept),
            binary(SIGN, NEARNESS_STRENGTH * 4 * unrounded, PAPER_FACTOR_STRENGTH * signs),
        ]

    candidates = grid.candidates(matrix, start, prior.shifts, fused).part(part)
    centre, strength = unrounded, NEARNESS_STRENGTH
    if prior.random:
        centre, strength = codes, PAPER_STD * PAPER_STRENGTH / 2
    logits, valid = _squared_distances(candidates, centre, grid, prior.random)
    logits.mul_(-strength / grid.spacing**2)
    logits -= (logits * valid).sum(0) / valid.sum(0)
    if prior.random:
        logits.add_(normal(len(candidates)), alpha=PAPER_STD)
    if isinstance(candidates, Listed):  # whose costs would take as much memory as the logits
        candidates = replace(candidates, costs=torch.empty(0))
    # Minus infinity has probability zero, so no gradient, and no step moves it.
    return [Logits(logits.masked_fill_(~valid, -torch.inf), candidates)]


def _squared_distances(
    candidates: Candidates, centre: Tensor, grid: Grid, from_codes: bool
) -> tuple[Tensor, Tensor]:
    """Return each candidate's squared distance from `centre`, and whether the grid has it."""
    if isinstance(candidates, Listed):
        distances = candidates.costs.clone()
        if from_codes:
            errors = candidates.choices.float() - centre.view(-1, candidates.vector).T
            distances = errors.square_().sum(1)
        return distances, torch.ones_like(distances, dtype=torch.bool)
    values = candidates.values(centre.device)
    origins = torch.zeros_like(centre) if candidates.origins is None else candidates.origins
    reached = values.unsqueeze(1) + origins
    valid = (reached >= grid.low) & (reached <= grid.high)
    return reached.sub_(centre).square_(), valid
