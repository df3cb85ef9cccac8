"""A layer's inputs and targets on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import zarr
from torch import Tensor

from gsqflow.activations.arrays import LINEAR_TARGETS, ORIGINAL, QUANTIZED, SIDE, SOLVED, TARGETS
from gsqflow.activations.chunks import side_arrays
from gsqflow.activations.overlap import read_ahead
from gsqflow.activations.stream import Stream
from gsqflow.device import block_precision
from gsqflow.files import link_tree, locked, remove
from gsqflow.models.block import Block
from gsqflow.models.states import States, is_read_by, outlasts
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup

RunBlock = Callable[[Iterable[States]], Iterable[States]]  # a block, from batches to batches
PARTIAL = ".partial"
WEIGHTS_DIGEST = "weights"  # an attribute of the array of solved outputs


def targets_array(block: Block) -> str:
    """Return where the outputs of the block's linears go, which leave out any routed experts."""
    return LINEAR_TARGETS if block.experts else TARGETS


class StateStream(Stream):
    """Hidden states, with whatever else goes with them in arrays of its own."""

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(path, device)
        self.side = {name: Stream(array, device) for name, array in side_arrays(path).items()}

    def create_alike(self, path: Path, width: int | None = None) -> "StateStream":
        shape = *self.shape[:-1], width or self.shape[-1]
        return StateStream.create(path, shape, self.dtype, self.device, self.in_int8)

    def read_states(self, sequences: Sequence[int], layer: int) -> States:
        return self._on_device(self._read_stored(layer, sequences))

    def batches(self, sequences: Sequence[int], layer: int) -> Iterator[States]:
        """Yield the states of each of `passes`."""
        stored = read_ahead(partial(self._read_stored, layer), self.passes(sequences), self.device)
        return map(self._on_device, stored)

    def write_states(self, sequences: Sequence[int], states: States, name: str) -> None:
        self.write(sequences, states.hidden, name)
        # Integers, such as the tokens themselves, would be rounded by a half type.
        for exact in (False, True):
            side = {n: v for n, v in states.side.items() if v.is_floating_point() != exact}
            self.write_side(sequences, side, name, exact)

    def write_side(
        self, sequences: Sequence[int], side: dict[str, Tensor], name: str, exact: bool
    ) -> None:
        for part, values in side.items():
            if part not in self.side:
                shape = self.shape[0], *values.shape[1:]
                dtype = torch.float32 if exact else self.dtype
                self._add_side(Stream.create(self.path / SIDE / part, shape, dtype, self.device))
            self.side[part].write(sequences, values, f"{name} ({part})")

    def transform_into(self, target: "StateStream", layer: int, run: RunBlock, name: str) -> None:
        """Fill `target` with the next layer's inputs."""
        self.transform_some(range(self.shape[0]), target, layer, run, name)
        self.pass_side_on(target, layer)

    def transform_some(
        self, sequences: range, target: "StateStream", layer: int, run: RunBlock, name: str
    ) -> None:
        with torch.no_grad(), block_precision(self.device), target.writing():
            outputs = run(self.batches(sequences, layer))
            for taken, states in zip(self.passes(sequences), outputs, strict=True):
                target.write_states(taken, states, name)

    def pass_side_on(self, target: "StateStream", layer: int) -> None:
        """Link what later layers need, and this one didn't replace, into `target`."""
        for name, stream in self.side.items():
            if outlasts(name, layer) and name not in target.side:
                link_tree(stream.path, target.path / SIDE / name)
                target._add_side(Stream(target.path / SIDE / name, self.device))

    def _read_stored(self, layer: int, sequences: Sequence[int]) -> States:
        wanted = (name for name in self.side if is_read_by(name, layer))
        side = {name: self.side[name].read_stored(sequences) for name in wanted}
        return States(self.read_stored(sequences), side)

    def _on_device(self, stored: States) -> States:
        side = {name: self.side[name].on_device(part) for name, part in stored.side.items()}
        return States(self.on_device(stored.hidden), side)

    def _add_side(self, stream: Stream) -> None:
        self.side[stream.path.name] = stream
        zarr.open_array(self.path, mode="r+").attrs[SIDE] = sorted(self.side)


class ActivationSet:
    """A layer's inputs on both streams, and its targets once some job has computed them."""

    def __init__(
        self, folder: Path, layer: int, device: torch.device, streams_differ: bool
    ) -> None:
        """Until a quantized layer has been passed, the streams are equal and stored once."""
        self._folder, self._layer, self._device = folder, layer, device
        self.streams_differ = streams_differ
        self.original = StateStream(folder / ORIGINAL, device)
        self.quantized = (
            StateStream(folder / QUANTIZED, device) if streams_differ else self.original
        )
        self.targets_name = f"Layer {layer}'s original output"
        self.outputs_name = f"Layer {layer}'s quantized output"

    @contextmanager
    def writing_targets(self, array: str = TARGETS) -> Iterator[StateStream | None]:
        """Yield a stream to fill with the targets, or None if they exist already."""
        path = self._folder / array
        with locked(path.with_suffix(".lock")):
            if path.exists():
                yield None
                return
            with self._writing(self.original, path) as stream:
                yield stream

    @contextmanager
    def writing_solved(self, digest: str) -> Iterator[StateStream]:
        """Yield a stream to fill with the layer's outputs under the weights of this digest."""
        path = self._folder / SOLVED
        with locked(path.with_suffix(".lock")):
            remove(path)
            with self._writing(self.quantized, path) as stream:
                yield stream
                zarr.open_array(stream.path, mode="r+").attrs[WEIGHTS_DIGEST] = digest

    def take_solved(self, digest: Callable[[], str], target: Path) -> bool:
        """Move those outputs to `target` if they are of these weights, and else delete them."""
        path = self._folder / SOLVED
        with locked(path.with_suffix(".lock")):
            if not path.exists():
                return False
            # First out of the way, so that a kill never leaves a part of them here.
            path.rename(target)
        attributes = zarr.open_array(target, mode="r+").attrs
        if attributes.pop(WEIGHTS_DIGEST) != digest():
            remove(target)
        return target.exists()

    @contextmanager
    def _writing(self, inputs: StateStream, path: Path) -> Iterator[StateStream]:
        """Yield a stream for what the layer makes of `inputs`. It appears whole or not at all."""
        unfinished = path.with_suffix(PARTIAL)
        try:
            stream = inputs.create_alike(unfinished)
            with stream.writing():
                yield stream
            inputs.pass_side_on(stream, self._layer)
            unfinished.rename(path)
        finally:
            remove(unfinished)

    def targets(
        self, run: RunBlock, array: str = TARGETS, group: ProcessGroup = SINGLE_PROCESS
    ) -> StateStream:
        """Return the original block's outputs. If no job has yet, the `group` computes them."""
        path = self._folder / array
        with self.writing_targets(array) if group.is_rank_zero else nullcontext() as stream:
            fill = partial(self._fill, run)
            first, *others = self.original.passes()
            if stream is not None:
                fill(stream, [first])  # which creates any further arrays, before others open them
            if group.any(stream is not None)[0]:
                stream = stream or StateStream(path.with_suffix(PARTIAL), self._device)
                fill(stream, [others[number] for number in group.share(len(others))])
                group.any(True)
        group.any(True)
        return StateStream(path, self._device)

    def _fill(self, run: RunBlock, stream: StateStream, passes: list[Sequence[int]]) -> None:
        if passes:
            sequences = range(passes[0][0], passes[-1][-1] + 1)
            self.original.transform_some(sequences, stream, self._layer, run, self.targets_name)
