"""What distillation trains of a packed layer, and the weights that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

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
from gsqflow.formats.grid import Grid
from gsqflow.formats.packing import CODES, SCALE, SHAPE, pack_codes, parts_of, unpack_weight
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.methods.distill.codes import CodeTraining, Draw, RelaxedLogits
from gsqflow.seeds import derive_seed
from gsqflow.training.lion import LEAST_SHARE

Tensors = dict[str, Tensor]
SCALE_ENDINGS = tuple(f".{name}" for name in (SCALE, *(STORED[part] for part in SCALES)))
MINIMUM_ENDING = ".weight_min_scales"


@dataclass(frozen=True)
class Trained:
    """What is trained besides the scales and the norms, and how."""

    minimums: bool = False
    codes: CodeTraining = field(default_factory=RelaxedLogits)
    sign_gradient: str = ""  # of binary factors


class LayerWeights:
    """It holds no weights. Its methods take the stored ones, `gains` and `latents`.

    A scale or norm weight is its stored value times one plus its gain. Latents are the values
    behind codes, or behind the signs of binary factors.
    """

    def __init__(self, stored: Tensors, grids: Mapping[str, Grid], trained: Trained) -> None:
        self._grids, self._trained = grids, trained
        self._coded = modules_with(stored, CODES)
        self._factored = modules_with(stored, STORED["middle"])
        # On the host, where reading them doesn't wait for a GPU.
        self._shapes = {name: stored[f"{name}.{SHAPE}"].cpu() for name in self._coded}
        self._norms = list(norms_in(stored))

    def initial_gains(self, stored: Tensors) -> Tensors:
        endings = (*SCALE_ENDINGS, MINIMUM_ENDING) if self._trained.minimums else SCALE_ENDINGS
        names = [*self._norms, *sorted(name for name in stored if name.endswith(endings))]
        return {name: torch.zeros_like(stored[name], dtype=torch.float32) for name in names}

    def initial_latents(self, stored: Tensors, seed: int) -> Tensors:
        latents = {}
        for name in self._coded:
            codes = unpack_weight(parts_of(stored, name)).codes
            latents[name] = self._trained.codes.initial(codes, self._grids[name])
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
            signs = {part: trainable_signs(own[part], self._trained.sign_gradient) for part in own}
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
        rounded = {}
        for name, scaled in _scaled(stored, gains).items():
            kind = stored[name].dtype
            rounded[name] = (
                scaled.to(kind) if name in self._norms else storable_scales(scaled, kind)
            )
        return rounded

    def _codes(self, name: str, packed: Tensor, latent: Tensor, draw: Draw | None) -> Tensor:
        own = draw and replace(draw, seed=derive_seed(draw.seed, name))
        return self._trained.codes.codes(packed, self._grids[name], latent, own)


def _spread(signs: Tensor, seed: int) -> Tensor:
    """Return latent values of unlike sizes. Equal ones would all flip in the same step."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.empty(signs.shape).uniform_(0.1, 1.9, generator=generator) * LATENT_SIZE
    return signs * sizes.to(signs.device)


def _scaled(stored: Tensors, gains: Tensors) -> Tensors:
    """No sign changes, so scales that must be positive stay so."""
    return {n: stored[n].float() * (1 + gain).clamp_min(LEAST_SHARE) for n, gain in gains.items()}
