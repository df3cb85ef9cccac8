"""The error of a block's output, from the quantized stream to the original's targets."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from gsqflow.activations.overlap import read_ahead
from gsqflow.activations.pool import Pool, joined, numbered
from gsqflow.activations.power import channel_power
from gsqflow.activations.prefetch import Prefetcher, Tensors
from gsqflow.activations.sets import StateStream
from gsqflow.activations.shares import BLOCK_OUTPUT, Shares
from gsqflow.activations.stream import Stream
from gsqflow.device import block_precision, matmul_type, micro_batch
from gsqflow.models.block import Block
from gsqflow.models.frozen import FrozenPart
from gsqflow.models.states import States, is_read_by
from gsqflow.training.loss import CHANNEL_SEQUENCES, error_named
from gsqflow.training.objectives.base import Workspace
from gsqflow.training.objectives.logits import LogitError

INPUTS, TARGETS, FROZEN = "inputs", "targets", "frozen"


class BlockObjective:
    def __init__(
        self,
        block: Block,
        trained: Collection[str],
        inputs: StateStream,
        targets: Stream,
        shares: Shares,
        workspace: Workspace,
        error: LogitError | None = None,
    ) -> None:
        """`trained` names the linears. An `error` replaces the one that the workspace names."""
        self._block, self._device = block, workspace.device
        measured = targets.passes(range(workspace.training)[:CHANNEL_SEQUENCES])
        powers = map(channel_power, map(targets.read, measured))
        self._error = error or error_named(workspace.loss, powers)
        equal = torch.ones(inputs.shape[0], 1, device=self._device)
        self._shares = shares.get(BLOCK_OUTPUT, equal)
        self._side = [name for name in inputs.side if is_read_by(name, block.layer)]
        self._streams: dict[str, Stream] = {INPUTS: inputs, TARGETS: targets}
        self._streams |= {name: inputs.side[name] for name in self._side}
        self._frozen = self._freeze(trained, inputs, workspace)
        # Autocast would convert these anew for every call.
        self._constants = {
            f"{name}.weight": linear.weight.to(matmul_type(self._device))
            for name, linear in block.linears.items()
            if name not in trained and not (self._frozen and self._frozen.holds(name))
        }

        size = inputs.shape[0] * sum(stream.sequence_bytes for stream in self._streams.values())
        # The model's own code around its head may wait for the device.
        self.is_static = size <= workspace.room and not error
        self._tables = self._read_tables(workspace.sequences) if self.is_static else {}
        self._pool = Pool(self._read, workspace.pool or 0, self._device)
        self._feed, self._pool_room = Prefetcher(self._take, self._device), workspace.pool_room

        self._training_error = self._error
        saved = partial(self.saved_bytes, trained, workspace.sequences[0])
        self.micro_batch = micro_batch(workspace.batch, inputs.shape[1], saved, self._device)
        self._compiled = workspace.compiled
        if workspace.compiled:
            self._training_error = error or torch.compile(self._error, dynamic=False)
            block.compile_training()

    def saved_bytes(self, trained: Collection[str], sequence: int) -> int:
        """Measure the activations that one sequence keeps for the backward pass."""
        dtype = matmul_type(self._device)
        parameters = {
            f"{name}.weight": self._block.linears[name].weight.to(dtype) for name in trained
        }
        parameters = {
            name: tensor.detach().requires_grad_()
            for name, tensor in (parameters | self._block.norms).items()
        }
        saved: dict[int, int] = {}

        def record(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda x: x):
            self(parameters, [sequence], torch.tensor([sequence], device=self._device))
        for weight in (self._constants | parameters).values():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        return sum(saved.values())

    def describe(self) -> str:
        parts = ["data on the device" if self.is_static else "streamed data"]
        if self._compiled:
            parts.append("compiled")
        if self._frozen:
            parts.append(f"{self._frozen.name} computed once")
        return ", ".join(parts)

    def expect(self, batches: Iterable[Sequence[int]]) -> None:
        if not self.is_static:
            batches = list(batches)
            self._pool.expect(chain.from_iterable(batches), self._pool_room())
            self._feed.expect(batches)

    def __call__(self, parameters: Tensors, sequences: Sequence[int], on_device: Tensor) -> Tensor:
        if self.is_static:
            # For so few rows, `index_select` has a CUDA kernel that is several times slower.
            data = {name: table[on_device] for name, table in self._tables.items()}
        else:
            data = joined(self._feed(sequences), self._streams)
        data = {name: self._streams[name].decode(stored) for name, stored in data.items()}
        states = States(data[INPUTS].float(), {name: data[name].float() for name in self._side})
        with block_precision(self._device):
            if self._frozen:
                outputs = self._frozen.run_rest(states, self._constants | parameters, data[FROZEN])
            else:
                outputs = self._block(states, self._constants | parameters).hidden
        error = self._training_error if torch.is_grad_enabled() else self._error
        return error(outputs, data[TARGETS], self._shares[on_device])

    def _read(self, sequence: int) -> Tensors:
        return {name: stream.read_stored([sequence]) for name, stream in self._streams.items()}

    def _take(self, sequences: Sequence[int]) -> Tensors:
        return numbered(map(self._pool.take, sequences))

    def _read_tables(self, sequences: Sequence[int]) -> Tensors:
        tables = {
            name: torch.empty(stream.stored_shape, dtype=stream.stored_type, device=self._device)
            for name, stream in self._streams.items()
        }
        for name, stream in self._streams.items():
            batches = stream.passes(sequences)
            loaded = read_ahead(stream.read_stored, batches, self._device)
            for batch, stored in zip(batches, loaded, strict=True):
                for sequence, values in zip(batch, stored, strict=True):
                    tables[name][sequence].copy_(values, non_blocking=True)
        return tables

    @torch.no_grad()
    def _freeze(
        self, trained: Collection[str], inputs: StateStream, workspace: Workspace
    ) -> FrozenPart | None:
        """Compute once a part that runs before every trained linear, such as dense attention."""
        layer = self._block.layer
        with block_precision(self._device):
            example = inputs.read_states(workspace.sequences[:1], layer)
            if frozen := FrozenPart.find(self._block, trained, example):
                stream = self._streams[FROZEN] = inputs.create_alike(workspace.folder / FROZEN)
                for sequences in inputs.passes(workspace.sequences):
                    outputs = frozen.output(inputs.read_states(sequences, layer))
                    stream.write(sequences, outputs, f"The output of layer {layer}'s {frozen.name}")
        return frozen
