"""What distillation trains of a packed layer, and the weights that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gsqflow.formats.binary_factors import (
    LATENT_SIZE,
    SCALES,
    SIGNS,
    STORED,
    Factors,
    trainable_signs,
)
from gsqflow.formats.block import modules_with, norms_in
from gsqflow.formats.grid import Grid, Listed, Unrounded
from gsqflow.formats.packing import CODES, SCALE, SHAPE, pack_codes, parts_of, unpack_weight
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.methods.gsq.listed import blend
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.methods.gsq.sampler import probabilities_of, relax
from gsqflow.seeds import derive_seed
from gsqflow.training.lion import LEAST_SHARE

Tensors = dict[str, Tensor]
SCALE_ENDINGS = tuple(f".{name}" for name in (SCALE, *(STORED[part] for part in SCALES)))


@dataclass(frozen=True)
class Draw:
    """What a step's soft codes follow from, so that every pass and process gets the same."""

    seed: int
    kappa: float
    tau: float


class _Relaxed(torch.autograd.Function):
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


class LayerWeights:
    """It holds no weights. Its methods take the stored ones, `gains` and `latents`.

    A scale or norm weight is its stored value times one plus its gain. Latents are the logits of
    codes, or the values behind the signs of binary factors.
    """

    def __init__(self, stored: Tensors, grids: Mapping[str, Grid], sign_gradient: str) -> None:
        self._grids, self._sign_gradient = grids, sign_gradient
        self._coded = modules_with(stored, CODES)
        self._factored = modules_with(stored, STORED["middle"])
        # On the host, where reading them doesn't wait for a GPU.
        self._shapes = {name: stored[f"{name}.{SHAPE}"].cpu() for name in self._coded}
        self._norms = list(norms_in(stored))

    def initial_gains(self, stored: Tensors) -> Tensors:
        names = [*self._norms, *sorted(name for name in stored if name.endswith(SCALE_ENDINGS))]
        return {name: torch.zeros_like(stored[name], dtype=torch.float32) for name in names}

    def initial_latents(self, stored: Tensors, seed: int) -> Tensors:
        latents = {}
        for name in self._coded:
            codes = unpack_weight(parts_of(stored, name)).codes
            (logits,) = initial_logits(
                codes, Unrounded(codes), self._grids[name], Prior(), slice(None)
            )
            latents[name] = logits.values
        for name in self._factored:
            factors = Factors.from_packed(parts_of(stored, name))
            for part in SIGNS:
                own_seed = derive_seed(seed, name, part)
                latents[f"{name}.{part}"] = _spread(getattr(factors, part), own_seed)
        return latents

    def parameters(
        self, stored: Tensors, gains: Tensors, latents: Tensors, draw: Draw | None
    ) -> Tensors:
        """Return what stands in for the block's own: in training, or as it would be stored."""
        stored = stored | (_scaled(stored, gains) if draw else self._rounded(stored, gains))
        parameters = {name: stored[name].float() for name in self._norms}
        for name in self._coded:
            weight = self._unpacked(stored, name)
            if name in latents:
                weight = replace(weight, codes=self._codes(name, weight.codes, latents[name], draw))
            parameters[f"{name}.weight"] = weight.dequantize()
        for name in self._factored:
            own = parts_of(latents, name)
            signs = {part: trainable_signs(own[part], self._sign_gradient) for part in own}
            factors = replace(Factors.from_packed(parts_of(stored, name)), **signs)
            parameters |= factors.thin_parameters(name)
        return parameters

    def packed(self, stored: Tensors, gains: Tensors, latents: Tensors) -> Tensors:
        """Return the layer as it would now be stored."""
        result = stored | self._rounded(stored, gains)
        if not latents:
            return result
        for name in self._coded:
            codes = self._codes(name, self._unpacked(stored, name).codes, latents[name], None)
            bits = self._grids[name].stored_bits
            result[f"{name}.{CODES}"] = pack_codes(codes.to(torch.int8), bits)
        for name in self._factored:
            factors = replace(
                Factors.from_packed(parts_of(result, name)), **parts_of(latents, name)
            )
            result |= {f"{name}.{part}": tensor for part, tensor in factors.packed().items()}
        return result

    def _unpacked(self, stored: Tensors, name: str) -> QuantizedWeight:
        return unpack_weight(parts_of(stored, name) | {SHAPE: self._shapes[name]})

    def _rounded(self, stored: Tensors, gains: Tensors) -> Tensors:
        return {
            name: (Tensor.to if name in self._norms else storable_scales)(each, stored[name].dtype)
            for name, each in _scaled(stored, gains).items()
        }

    def _codes(self, name: str, old: Tensor, logits: Tensor, draw: Draw | None) -> Tensor:
        """Return soft codes, or without a `draw` the likeliest."""
        candidates = self._grids[name].candidates(old, Unrounded(old), Prior().shifts)
        if not draw:
            return candidates.pick(logits.max(0).indices).view(old.shape)
        own = replace(draw, seed=derive_seed(draw.seed, name))
        if isinstance(candidates, Listed):
            noise = GumbelNoise(own.seed, old.device).draw(logits.shape)
            chances = probabilities_of(logits, noise, own.kappa, own.tau)
            return blend(chances, candidates.choices.float()).reshape(old.shape)
        soft = _Relaxed.apply(logits, candidates.values(old.device), own)
        return candidates.around_origins(soft).view(old.shape)


def _spread(signs: Tensor, seed: int) -> Tensor:
    """Return latent values of unlike sizes. Equal ones would all flip in the same step."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.empty(signs.shape).uniform_(0.1, 1.9, generator=generator) * LATENT_SIZE
    return signs * sizes.to(signs.device)


def _scaled(stored: Tensors, gains: Tensors) -> Tensors:
    """No sign changes, so scales that must be positive stay so."""
    return {n: stored[n].float() * (1 + gain).clamp_min(LEAST_SHARE) for n, gain in gains.items()}
