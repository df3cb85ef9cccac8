"""The error of a shard's part of the router-weighted output."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.activations.pool import Pool, joined, numbered
from gsqflow.activations.prefetch import Prefetcher, Tensors
from gsqflow.activations.routed import RoutedTokens
from gsqflow.device import block_precision, matmul_type, micro_batch
from gsqflow.models.experts.routed import Experts
from gsqflow.models.experts.routing import DOWN, Dispatch
from gsqflow.tensor_files import load_tensors, save_tensors
from gsqflow.training.loss import CHANNEL_SEQUENCES, error_named
from gsqflow.training.objectives.base import Workspace

ROWS = ("inputs", "targets", "shares", "power")  # for each token; these go to the device
ROUTING = ("chosen", "gates")  # these stay on the host, which sorts the tokens without a wait


class ExpertObjective:
    """Computes a sequence's targets as it enters the pool, or without a pool all at the start.

    In that case sequences stay on the device for as long as there is room, and the rest go to disk.
    """

    is_static = False  # the number of tokens differs from step to step

    def __init__(
        self, experts: Experts, numbers: range, routed: RoutedTokens, workspace: Workspace
    ) -> None:
        self._function, self._stacks = experts.function(numbers), list(experts.shapes)
        self._numbers, self._length = numbers, routed.length
        self._device, self._folder = workspace.device, workspace.folder
        powers = routed.channel_powers(range(workspace.training)[:CHANNEL_SEQUENCES])
        self._error = error_named(workspace.loss, [powers])
        self._routed, dtype = routed, matmul_type(self._device)
        self._originals = {name: stack.to(dtype) for name, stack in experts.read(numbers).items()}
        self._held: dict[int, Tensors] = {}
        self._stored: set[int] = set()
        if not workspace.pool:
            self._compute_all(workspace)
        load = self._compute if workspace.pool else self._computed
        self._pool = Pool(load, workspace.pool or 0, self._device, on_host=ROUTING)
        self._pool_size, self._pool_room = workspace.pool, workspace.pool_room
        width, inner = experts.shapes[DOWN][1:]
        # The shard's experts that a token meets, allowing for twice an even router's share.
        met = min(routed.choices, 2 * routed.choices * len(numbers) / experts.count)
        # Each pair saves about three rows of each width in bfloat16, and the loss more in float32.
        saved = routed.length * (6 * met * (width + inner) + 12 * min(1, met) * width)
        self.micro_batch = micro_batch(workspace.batch, routed.length, lambda: saved, self._device)
        self._feed = Prefetcher(self._read, self._device)

    def describe(self) -> str:
        if self._pool_size:
            return f"a pool of {self._pool_size} sequences"
        return f"{len(self._held)} sequences on the device and {len(self._stored)} streamed"

    def expect(self, batches: Iterable[Sequence[int]]) -> None:
        batches = list(batches)
        self._pool.expect(chain.from_iterable(batches), self._pool_room())
        self._feed.expect(batches)

    def __call__(self, parameters: Tensors, sequences: Sequence[int], on_device: Tensor) -> Tensor:
        if not (data := self._feed(sequences)):
            return torch.zeros((), device=self._device)
        dispatch = Dispatch(*(data[field.name] for field in fields(Dispatch)))
        inputs, targets, shares, power = joined(data, ROWS).values()
        stacks = {name: parameters[f"{name}.weight"] for name in self._stacks}
        with block_precision(self._device):
            outputs = self._function(inputs, dispatch, stacks)
        # The other tokens count as zeros, so that the shards' losses add up.
        error = self._error(outputs, targets, shares, power)
        return error * len(outputs) / (len(sequences) * self._length)

    def _path(self, sequence: int) -> Path:
        return self._folder / f"{sequence}.safetensors"

    def _read(self, sequences: Sequence[int]) -> Tensors:
        if not (examples := list(filter(None, map(self._pool.take, sequences)))):
            return {}
        chosen, gates = (torch.cat([example[name] for example in examples]) for name in ROUTING)
        rows = numbered({name: example[name] for name in ROWS} for example in examples)
        return vars(Dispatch.of(chosen, gates, self._numbers)) | rows

    def _compute_all(self, workspace: Workspace) -> None:
        room = workspace.room
        for sequence, example in self._examples(workspace.sequences):
            room -= sum(example[name].nbytes for name in ROWS)
            if room >= 0:
                self._held[sequence] = {name: part.clone() for name, part in example.items()}
            else:
                save_tensors(self._path(sequence), example)
                self._stored.add(sequence)
        self._originals.clear()

    def _computed(self, sequence: int) -> Tensors:
        """Return a sequence's rows, or nothing if it has no tokens for this shard."""
        if sequence in self._stored:
            return load_tensors(self._path(sequence))
        return self._held.get(sequence, {})

    def _compute(self, sequence: int) -> Tensors:
        return dict(self._examples([sequence])).get(sequence, {})

    @torch.no_grad()
    def _examples(self, sequences: Sequence[int]) -> Iterator[tuple[int, Tensors]]:
        routed, originals = self._routed, self._originals
        for batch in routed.batches(sequences, self._numbers):
            assert batch.original is not None
            with block_precision(self._device):
                targets = self._function(batch.original, batch.dispatch, originals)
            rows = batch.quantized.to(routed.dtype), targets.to(routed.dtype)
            tensors = (*rows, batch.shares, batch.power, batch.chosen.cpu(), batch.gates.cpu())
            counts = (batch.dispatch.tokens // self._length).bincount(
                minlength=len(batch.sequences)
            )
            parts = zip(*(tensor.split(counts.tolist()) for tensor in tensors), strict=True)
            for sequence, example in zip(batch.sequences, parts, strict=True):
                if len(example[0]):
                    yield sequence, dict(zip((*ROWS, *ROUTING), example, strict=True))
