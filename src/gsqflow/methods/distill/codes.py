"""The two ways in which distillation trains a matrix's codes, through latent values."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gsqflow.formats.grid import Grid, Listed, Unrounded
from gsqflow.methods.gsq.listed import blend
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.methods.gsq.sampler import probabilities_of, relax

LEAST_OFFSET = 0.5  # in steps of the grid; a vector whose offsets are all smaller keeps its codes


@dataclass(frozen=True)
class Draw:
    """What a step's soft codes follow from, so that every pass and process gets the same."""

    seed: int
    kappa: float
    tau: float


class CodeTraining(Protocol):
    """`packed` are the codes that distillation starts from."""

    def initial(self, packed: Tensor, grid: Grid) -> Tensor:
        """Return latent values that stand for those."""

    def codes(self, packed: Tensor, grid: Grid, latent: Tensor, draw: Draw | None) -> Tensor:
        """Return float32 codes with a gradient, or without a `draw` those to store."""


class RoundedOffsets:
    """Each code has an offset, and their sum is rounded. The gradient passes straight through."""

    def initial(self, packed: Tensor, grid: Grid) -> Tensor:
        return torch.zeros_like(packed, dtype=torch.float32)

    def codes(self, packed: Tensor, grid: Grid, latent: Tensor, draw: Draw | None) -> Tensor:
        return _Rounding.apply(latent, packed, grid)


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, latent: Tensor, packed: Tensor, grid: Grid) -> Tensor:
        context.spacing = grid.spacing
        offsets, codes = latent.reshape(-1, grid.vector), packed.float()
        # Few vectors are this far out, and searching a codebook for all would outlast the step.
        far = (latent.abs().flatten() >= LEAST_OFFSET).nonzero()[:, 0] // grid.vector
        if len(far := far.unique_consecutive()):
            vectors = codes.view_as(offsets)
            with torch.autocast(codes.device.type, enabled=False):
                vectors[far] = grid.nearest(vectors[far] + grid.spacing * offsets[far])
        return codes

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.spacing * gradient, None, None


class RelaxedLogits:
    """The Gumbel relaxation, as editions 1 to 4 have it. At their rate hardly a code flips."""

    def initial(self, packed: Tensor, grid: Grid) -> Tensor:
        (logits,) = initial_logits(packed, Unrounded(packed), grid, Prior(), slice(None))
        return logits.values

    def codes(self, packed: Tensor, grid: Grid, latent: Tensor, draw: Draw | None) -> Tensor:
        candidates = grid.candidates(packed, Unrounded(packed), Prior().shifts)
        if not draw:
            return candidates.pick(latent.max(0).indices).view(packed.shape)
        if isinstance(candidates, Listed):
            noise = GumbelNoise(draw.seed, packed.device).draw(latent.shape)
            probabilities = probabilities_of(latent, noise, draw.kappa, draw.tau)
            return blend(probabilities, candidates.choices.float()).reshape(packed.shape)
        soft = _Relaxation.apply(latent, candidates.values(packed.device), draw)
        return candidates.around_origins(soft).view(packed.shape)


class _Relaxation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, candidates: Tensor, draw: Draw) -> Tensor:
        noise = GumbelNoise(draw.seed, logits.device).draw(logits.shape)
        with torch.autocast(logits.device.type, enabled=False):
            soft, derivatives = relax(logits, candidates, noise, draw.kappa, draw.tau)
        context.save_for_backward(derivatives)
        return soft

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * gradient, None, None
