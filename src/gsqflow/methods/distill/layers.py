"""A whole model's blocks as modules that own their tensors, so that FSDP can shard them."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from gsqflow.device import matmul_type, portions
from gsqflow.methods.distill.bundle import Bundle, ByteBundle
from gsqflow.methods.distill.weights import LayerWeights, Tensors
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routed import expert_name, stacks_from
from gsqflow.models.states import States
from gsqflow.process_group import ProcessGroup
from gsqflow.training.whole_model import sharding, whole

PINNED_VALUES = 1 << 22  # of four bytes, in each piece of a layer that waits on the host


class Layer(nn.Module):
    """A block whose codes stay packed, and become weights only for the length of a call."""

    def __init__(
        self,
        model: BlockModel,
        number: int,
        stored: Tensors,
        weights: LayerWeights,
        train_codes: bool = False,
        recompute: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.number, self._weights, self._recompute = number, weights, recompute
        packed = {name.rpartition(".")[0] + ".weight" for name in stored}
        with model.block(number) as block:
            loaded = {n: p.data for n, p in block.module.named_parameters() if not p.is_meta}
            matrices = {f"{name}.weight" for name in block.linears}
            dense = {
                name: tensor.to(matmul_type(model.device)) if name in matrices else tensor
                for name, tensor in loaded.items()
                if name not in packed
            }
        self._block, self._dense, self._device = block, list(dense), model.device
        self._bytes = ByteBundle(stored | dense)
        self.frozen = nn.Parameter(self._bytes.join(stored | dense, model.device), False)
        self.on_host: list[Tensor] = []
        gains = weights.initial_gains(stored)
        latents = weights.initial_latents(stored, seed) if train_codes else {}
        self._gain_layout, self._latent_layout = Bundle(gains), Bundle(latents)
        self.gains = nn.Parameter(Bundle.join(gains)) if gains else None
        self.latents = nn.Parameter(Bundle.join(latents)) if latents else None

    def forward(self, hidden: Tensor, side: Tensors) -> tuple[Tensor, Tensors]:
        """Run the layer. In evaluation mode, it is just as it would be stored."""
        if self._recompute and torch.is_grad_enabled():
            parks = portions(self._device).parks_inputs
            with save_on_cpu(pin_memory=True) if parks else nullcontext():
                return checkpoint(self._run, hidden, side, use_reentrant=False)
        return self._run(hidden, side)

    @torch.no_grad()
    def trained(self) -> Tensors:
        """Return the stored tensors that have changed. Every process must call this."""
        stored, _, gains, latents = self._split(
            *map(whole, (self.frozen, self.gains, self.latents))
        )
        trained = self._weights.trained(stored, gains, latents)
        return {name: tensor.cpu().clone() for name, tensor in trained.items()}

    def move_to_host(self) -> None:
        """Keep the frozen tensors there, from where each call copies them to the GPU."""
        # Pinned memory comes in powers of two, so one piece might take twice its size.
        self.on_host = [piece.cpu().pin_memory() for piece in self.frozen.split(PINNED_VALUES)]
        self.frozen = nn.Parameter(self.frozen.new_empty(0), False)

    def move_to_device(self) -> None:
        self.frozen, self.on_host = nn.Parameter(self._uploaded(), False), []

    def _uploaded(self) -> Tensor:
        flat = torch.empty(sum(map(len, self.on_host)), device=self._device)
        for place, piece in zip(flat.split(PINNED_VALUES), self.on_host, strict=True):
            place.copy_(piece, non_blocking=True)
        return flat

    def _split(
        self, frozen: Tensor | None, gains: Tensor | None, latents: Tensor | None
    ) -> tuple[Tensors, Tensors, Tensors, Tensors]:
        assert frozen is not None
        stored = self._bytes.split(self._uploaded() if self.on_host else frozen)
        dense = {name: stored.pop(name) for name in self._dense}
        return stored, dense, self._gain_layout.split(gains), self._latent_layout.split(latents)

    def _run(self, hidden: Tensor, side: Tensors) -> tuple[Tensor, Tensors]:
        stored, dense, gains, latents = self._split(self.frozen, self.gains, self.latents)
        weights, experts = self._weights, self._block.experts
        stored, module = weights.scaled(stored, gains, self.training), None
        read_experts = None
        if experts and weights.has_experts(experts.local_name):
            module = experts.local_name

            # A slice at a time, since all of them in float32 would take gigabytes.
            def expert_weight(expert: int, projection: str) -> Tensor:
                name = expert_name(experts.local_name, expert, projection)
                return weights.matrix(stored, latents, name)

            read_experts = partial(stacks_from, experts.projections, expert_weight)
        parameters = dense | weights.parameters(stored, latents, module)
        states = States(hidden, side)
        (outputs,) = self._block.run([states], parameters, read_experts)
        states = states.after(self.number, outputs)
        return states.hidden, states.side


def original_layer(model: BlockModel, number: int, recompute: bool = False) -> Layer:
    """Return a layer with nothing packed, and so nothing to train."""
    return Layer(model, number, {}, LayerWeights({}, {}), recompute=recompute)


class Chain(nn.Module):
    """All layers of a model, without its embedding and its head."""

    def __init__(
        self, layers: Iterable[Layer], process_group: ProcessGroup, device: torch.device
    ) -> None:
        """Shard each layer before the next is built, so no process ever holds the model."""
        super().__init__()
        shard = sharding(process_group, device)
        self.device = device
        on_one_gpu = process_group.size == 1 and device.type == "cuda"
        self.layers = nn.ModuleList(map(_on_host if on_one_gpu else shard, layers))
        shard(self)

    def settle(self, room: int) -> int:
        """Move onto the GPU those of the host's layers that fit `room`, and return what is left."""
        for layer in cast(Iterable[Layer], self.layers):
            if 0 < (size := sum(piece.nbytes for piece in layer.on_host)) <= room:
                room -= size
                layer.move_to_device()
        return room

    def forward(self, hidden: Tensor, side: Tensors, all_layers: bool) -> list[Tensor]:
        """Return the output of every layer, or of the last alone."""
        outputs: list[Tensor] = []
        for layer in self.layers:
            hidden, side = layer(hidden, side)
            outputs = [*outputs, hidden] if all_layers else [hidden]
        return outputs


def _on_host(layer: Layer) -> Layer:
    layer.move_to_host()
    return layer
