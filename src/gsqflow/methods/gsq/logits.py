"""The logits that training starts from, and the codes that they stand for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.formats.grid import Grid
from gsqflow.formats.widths import TERNARY

NEARNESS_STRENGTH = 0.03
PAPER_SPREAD, PAPER_STRENGTH, PAPER_FACTOR_STRENGTH = 0.01, 6, 3
MOST_WHOLE_LEVELS = 4  # a larger grid is trained as shifts from the starting code
MASK, SIGN = range(2), range(-1, 2, 2)


@dataclass(frozen=True)
class Prior:
    random: bool = False  # the paper's; otherwise by nearness to the unrounded value
    shifts: int = 1  # to either side
    factored: bool = False  # a ternary code as a mask times a sign
    seed: int = 0


@dataclass(frozen=True)
class Logits:
    """A choice for each weight: its code is its origin, if any, plus one of the candidates."""

    values: Tensor  # [candidates, weights]
    candidates: range
    origins: Tensor | None = None


def initial_logits(
    codes: Tensor, unrounded: Tensor, grid: Grid, prior: Prior, own: slice
) -> list[Logits]:
    """Return the choices whose product is the code, for `own` of a matrix's flat weights."""
    count, codes, unrounded = len(codes), codes[own], unrounded[own].float()
    random = torch.Generator(codes.device).manual_seed(prior.seed)

    def normal(planes: int) -> Tensor:
        # Drawn for the whole matrix, so that a weight's doesn't depend on who holds it.
        draws = (torch.randn(count, generator=random, device=codes.device) for _ in range(planes))
        return torch.stack([each[own] for each in draws])

    def binary(candidates: range, lead: Tensor, paper_prior: Tensor) -> Logits:
        """Two opposite logits act as one: Lion keeps them so, and their noise is logistic."""
        logit = PAPER_SPREAD * (normal(1)[0] + paper_prior) if prior.random else lead / 2
        return Logits(torch.stack([-logit, logit]), candidates)

    signs = torch.where(unrounded < 0, -1.0, 1.0)
    if grid.bits == 1:
        return [binary(SIGN, NEARNESS_STRENGTH * unrounded, PAPER_STRENGTH * codes)]
    if grid.bits == TERNARY and prior.factored:
        kept = 2.0 * codes.abs() - 1
        mask_lead = NEARNESS_STRENGTH * (2 * unrounded.abs() - 1)
        return [
            binary(MASK, mask_lead, PAPER_FACTOR_STRENGTH * kept),
            binary(SIGN, NEARNESS_STRENGTH * 4 * unrounded, PAPER_FACTOR_STRENGTH * signs),
        ]

    shifted = len(grid.codes) > MOST_WHOLE_LEVELS
    candidates = range(-prior.shifts, prior.shifts + 1) if shifted else grid.codes
    reached = torch.tensor(candidates, dtype=torch.float32, device=codes.device).unsqueeze(1)
    reached = reached + (codes if shifted else torch.zeros_like(codes))
    valid = (reached >= grid.low) & (reached <= grid.high)
    centre, strength = unrounded, NEARNESS_STRENGTH
    if prior.random:
        centre, strength = codes, PAPER_SPREAD * PAPER_STRENGTH / 2
    logits = reached.sub_(centre).square_().mul_(-strength)
    logits -= (logits * valid).sum(0) / valid.sum(0)
    if prior.random:
        logits.add_(normal(len(candidates)), alpha=PAPER_SPREAD)
    # Minus infinity has probability zero, so no gradient, and no step moves it.
    return [Logits(logits.masked_fill_(~valid, -torch.inf), candidates, codes if shifted else None)]
