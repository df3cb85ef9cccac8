"""What distillation trains of a packed layer, and the weights that follow from it."""

from collections.abc import Mapping
from dataclasses import replace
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
from gsqflow.formats.grid import Grid
from gsqflow.formats.packing import CODES, SCALE, SHAPE, packed_codes, parts_of, unpack_weight
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.seeds import derive_seed
from gsqflow.training.lion import LEAST_FRACTION

Tensors = dict[str, Tensor]
SCALE_ENDINGS = tuple(
    f".{name}" for name in (SCALE, "weight_min_scales", *(STORED[part] for part in SCALES))
)
LEAST_OFFSET = 0.5  # in steps of the grid; a vector whose offsets are all smaller keeps its codes


class LayerWeights:
    """Makes a layer's weights from the stored ones, `gains` and `latents`, and holds none itself.

    A scale or norm weight is its stored value times one plus its gain. Latents are the codes'
    offsets, or the real values behind the signs of binary factors.
    """

    def __init__(self, stored: Tensors, grids: Mapping[str, Grid], sign_gradient: str = "") -> None:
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
            latents[name] = torch.zeros_like(codes, dtype=torch.float32)
        for name in self._factored:
            factors = Factors.from_packed(parts_of(stored, name))
            for part in SIGNS:
                signs = getattr(factors, part)
                latents[f"{name}.{part}"] = _with_random_sizes(signs, derive_seed(seed, name, part))
        return latents

    def scaled(self, stored: Tensors, gains: Tensors, training: bool) -> Tensors:
        """Apply the gains. Outside training, scales are rounded as for storing."""
        return stored | (_scaled(stored, gains) if training else self._rounded(stored, gains))

    def matrix(self, stored: Tensors, latents: Tensors, name: str) -> Tensor:
        """Return a linear's weight of codes from the `scaled` tensors."""
        weight = self._unpacked(stored, name)
        if name in latents:
            codes = offset_codes(weight.codes, latents[name], self._grids[name])
            weight = replace(weight, codes=codes)
        return weight.dequantize()

    def parameters(self, stored: Tensors, latents: Tensors, experts: str | None) -> Tensors:
        """Return the block's parameters from the `scaled` tensors, but for those of `experts`."""
        parameters = {name: stored[name].float() for name in self._norms}
        for name in self._coded:
            if not name.startswith(f"{experts}."):
                parameters[f"{name}.weight"] = _as_multiplied(self.matrix(stored, latents, name))
        for name in self._factored:
            signs = {
                part: trainable_signs(latent, self._sign_gradient)
                for part, latent in parts_of(latents, name).items()
            }
            factors = replace(Factors.from_packed(parts_of(stored, name)), **signs)
            parameters |= factors.thin_parameters(name)
        return parameters

    def has_experts(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._coded)

    def trained(self, stored: Tensors, gains: Tensors, latents: Tensors) -> Tensors:
        """Return the tensors that training changes, as they would now be stored."""
        result = self._rounded(stored, gains)
        if not latents:
            return result
        for name in self._coded:
            grid = self._grids[name]
            codes = offset_codes(self._unpacked(stored, name).codes, latents[name], grid)
            packed = packed_codes(codes.to(torch.int8), grid)
            result |= {f"{name}.{part}": tensor for part, tensor in packed.items()}
        for name in self._factored:
            factors = replace(
                Factors.from_packed(parts_of(stored | result, name)), **parts_of(latents, name)
            )
            result |= {f"{name}.{part}": tensor for part, tensor in factors.packed().items()}
        return result

    def _unpacked(self, stored: Tensors, name: str) -> QuantizedWeight:
        return unpack_weight(parts_of(stored, name) | {SHAPE: self._shapes[name]})

    def _rounded(self, stored: Tensors, gains: Tensors) -> Tensors:
        rounded = {}
        for name, scaled in _scaled(stored, gains).items():
            dtype = stored[name].dtype
            is_norm = name in self._norms
            rounded[name] = scaled.to(dtype) if is_norm else storable_scales(scaled, dtype)
        return rounded


def _as_multiplied(weight: Tensor) -> Tensor:
    """Cast at once as autocast would, so that no block is held in float32."""
    return weight.bfloat16() if torch.is_autocast_enabled(weight.device.type) else weight


def _with_random_sizes(signs: Tensor, seed: int) -> Tensor:
    """Return latent values of unlike sizes. Equal ones would all flip in the same step."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.empty(signs.shape).uniform_(0.1, 1.9, generator=generator) * LATENT_SIZE
    return signs * sizes.to(signs.device)


def _scaled(stored: Tensors, gains: Tensors) -> Tensors:
    """Apply the gains. No sign changes, so scales that must be positive stay so."""
    return {
        n: stored[n].float() * (1 + gain).clamp_min(LEAST_FRACTION) for n, gain in gains.items()
    }


def offset_codes(packed: Tensor, offsets: Tensor, grid: Grid) -> Tensor:
    """Round `packed + spacing * offsets` to float32 codes, with a straight-through gradient."""
    return _Rounding.apply(offsets, packed, grid)


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, offsets: Tensor, packed: Tensor, grid: Grid) -> Tensor:
        context.spacing = grid.spacing
        offsets, codes = offsets.reshape(-1, grid.vector), packed.float()
        # Few vectors are this far out, and searching a codebook for all would outlast the step.
        far = (offsets.abs().flatten() >= LEAST_OFFSET).nonzero()[:, 0] // grid.vector
        if len(far := far.unique_consecutive()):
            vectors = codes.view_as(offsets)
            with torch.autocast(codes.device.type, enabled=False):
                vectors[far] = grid.nearest(vectors[far] + grid.spacing * offsets[far])
        return codes

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.spacing * gradient, None, None
