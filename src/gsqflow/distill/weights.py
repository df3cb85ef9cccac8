"""What distillation trains of a packed layer, and the weights that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gsqflow.quant.block import modules_with, norms_in
from gsqflow.quant.factors import (
    LATENT_SIZE,
    SCALES,
    SIGNS,
    STORED,
    Factors,
    trainable_signs,
)
from gsqflow.quant.grid import Grid, storable_scales
from gsqflow.quant.lion import LEAST_SHARE
from gsqflow.quant.logits import Prior, starting_logits
from gsqflow.quant.noise import GumbelNoise
from gsqflow.quant.packing import PACKED, SCALE, pack_codes, parts_of, unpack_weight
from gsqflow.quant.sampler import relax
from gsqflow.seeds import derive_seed
from gsqflow.widths import stored_bits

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
    """It holds no tensors. Its methods take the stored ones, `gains` and `latents`.

    A scale or norm weight is its stored value times one plus its gain. Latents are the logits of
    codes, or the values behind the signs of binary factors.
    """

    def __init__(self, stored: Tensors, grids: Mapping[str, Grid], sign_gradient: str) -> None:
        self._grids, self._sign_gradient = grids, sign_gradient
        self._coded = modules_with(stored, PACKED)
        self._factored = modules_with(stored, STORED["middle"])
        self._norms = list(norms_in(stored))
        self._choices: dict[str, tuple[range, bool]] = {}  # candidates, and whether they are shifts

    def starting_gains(self, stored: Tensors) -> Tensors:
        names = [*self._norms, *sorted(name for name in stored if name.endswith(SCALE_ENDINGS))]
        return {name: torch.zeros_like(stored[name], dtype=torch.float32) for name in names}

    def starting_latents(self, stored: Tensors) -> Tensors:
        latents = {}
        for name in self._coded:
            codes = unpack_weight(parts_of(stored, name)).codes.flatten()
            (logits,) = starting_logits(codes, codes, self._grids[name], Prior(), slice(None))
            latents[name] = logits.values
            self._choices[name] = logits.candidates, logits.origins is not None
        for name in self._factored:
            factors = Factors.from_packed(parts_of(stored, name))
            latents |= {f"{name}.{n}": getattr(factors, n) * (LATENT_SIZE / 2) for n in SIGNS}
        return latents

    def parameters(self, stored: Tensors, gains: Tensors, latents: Tensors, draw: Draw) -> Tensors:
        """Return what stands in for the block's parameters in training."""
        stored = stored | _scaled(stored, gains)
        parameters = {name: stored[name].float() for name in self._norms}
        for name in self._coded:
            weight = unpack_weight(parts_of(stored, name))
            if name in latents:
                own = replace(draw, seed=derive_seed(draw.seed, name))
                soft = _Relaxed.apply(latents[name], self._candidates(name, weight.codes), own)
                weight = replace(weight, codes=self._codes(name, soft, weight.codes))
            parameters[f"{name}.weight"] = weight.dequantize()
        for name in self._factored:
            signs = {
                n: trainable_signs(t, self._sign_gradient)
                for n, t in parts_of(latents, name).items()
            }
            factors = replace(Factors.from_packed(parts_of(stored, name)), **signs)
            parameters |= factors.parameters(name)
        return parameters

    def packed(self, stored: Tensors, gains: Tensors, latents: Tensors) -> Tensors:
        """Return the layer as it would now be stored."""
        result = dict(stored)
        for name, values in _scaled(stored, gains).items():
            dtype = stored[name].dtype
            result[name] = (
                values.to(dtype) if name in self._norms else storable_scales(values, dtype)
            )
        for name in self._coded if latents else ():
            old = unpack_weight(parts_of(stored, name)).codes
            codes = self._codes(
                name, self._candidates(name, old)[latents[name].max(0).indices], old
            )
            bits = stored_bits(self._grids[name].bits)
            result[f"{name}.{PACKED}"] = pack_codes(codes.to(torch.int8), bits).to(old.device)
        for name in self._factored if latents else ():
            factors = replace(
                Factors.from_packed(parts_of(result, name)), **parts_of(latents, name)
            )
            result |= {f"{name}.{part}": tensor for part, tensor in factors.packed().items()}
        return result

    def _candidates(self, name: str, codes: Tensor) -> Tensor:
        return torch.tensor(self._choices[name][0], dtype=torch.float32, device=codes.device)

    def _codes(self, name: str, chosen: Tensor, old: Tensor) -> Tensor:
        return chosen.view(old.shape) + old if self._choices[name][1] else chosen.view(old.shape)


def _scaled(stored: Tensors, gains: Tensors) -> Tensors:
    """No sign changes, so scales that must be positive stay so."""
    return {n: stored[n].float() * (1 + gain).clamp_min(LEAST_SHARE) for n, gain in gains.items()}
