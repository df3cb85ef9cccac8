"""A layer's inputs and targets on disk."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import zarr
from torch import Tensor

from gsqflow.activations.arrays import LINEAR_TARGETS, ORIGINAL, QUANTIZED, SIDE, TARGETS
from gsqflow.activations.chunks import side_arrays
from gsqflow.activations.stream import Stream
from gsqflow.device import block_precision
from gsqflow.files import link_tree, locked
from gsqflow.models.block import Block
from gsqflow.models.states import States, is_read_by, outlasts

RunBlock = Callable[[Iterable[States]], Iterable[States]]  # a block, from batches to batches


def targets_array(block: Block) -> str:
    """Return where the outputs of the block's linears go, which leave out any routed experts."""
    return LINEAR_TARGETS if block.experts else TARGETS


class StateStream(Stream):
    """Hidden states, with whatever else goes with them in arrays of its own."""

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(path, device)
        self.side = {name: Stream(each, device) for name, each in side_arrays(path).items()}

    def create_alike(self, path: Path) -> "StateStream":
        return StateStream.create(path, self.shape, self.dtype, self.device)

    def read_states(self, sequences: Sequence[int], layer: int) -> States:
        wanted = (name for name in self.side if is_read_by(name, layer))
        return States(self.read(sequences), {n: self.side[n].read(sequences) for n in wanted})

    def batches(self, sequences: Sequence[int], layer: int) -> Iterator[States]:
        return (self.read_states(each, layer) for each in self.passes(sequences))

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
        with torch.no_grad(), block_precision(self.device):
            outputs = run(self.read_states(sequences, layer) for sequences in self.passes())
            for sequences, states in zip(self.passes(), outputs, strict=True):
                target.write_states(sequences, states, name)
        self.pass_side_on(target, layer)

    def pass_side_on(self, target: "StateStream", layer: int) -> None:
        """Link what later layers need, and this one didn't replace, into `target`."""
        for name, stream in self.side.items():
            if outlasts(name, layer) and name not in target.side:
                link_tree(stream.path, target.path / SIDE / name)
                target._add_side(Stream(target.path / SIDE / name, self.device))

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

    @contextmanager
    def writing_targets(self, array: str = TARGETS) -> Iterator[StateStream | None]:
        """Yield a stream to fill with the targets, or None if they exist already."""
        path = self._folder / array
        with locked(path.with_suffix(".lock")):
            if path.exists():
                yield None
                return
            partial = path.with_suffix(".partial")
            try:
                stream = self.original.create_alike(partial)
                yield stream
                self.original.pass_side_on(stream, self._layer)
                partial.rename(path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def targets(self, run: RunBlock, array: str = TARGETS) -> StateStream:
        """Return the original block's outputs, computing them only if no job has yet."""
        with self.writing_targets(array) as stream:
            if stream is not None:
                self.original.transform_into(stream, self._layer, run, self.targets_name)
        return StateStream(self._folder / array, self._device)
