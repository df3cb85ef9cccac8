"""Hidden states on disk: one zarr array per stream, one chunk per sequence."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import torch
import zarr
from torch import Tensor
from zarr.codecs import Crc32cCodec

from gsqflow.device import block_precision, passes
from gsqflow.errors import GsqflowError
from gsqflow.files import locked
from gsqflow.store.chunks import read_chunk, write_chunk
from gsqflow.store.layout import ORIGINAL, QUANTIZED, TARGETS

FORMAT = 1
_BFLOAT16_NAN = 0x7FC0


def _as_bytes(hidden: Tensor) -> np.ndarray:
    return hidden.flatten(1).contiguous().view(torch.uint8).numpy()


class Stream:
    """Hidden states of `[sequences, length, width]`."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self._device = path, device
        try:
            array = zarr.open_array(path, mode="r")
        except (OSError, ValueError) as error:
            raise self._damaged(str(error)) from error
        if array.attrs.get("format") != FORMAT:
            raise self._damaged("it has an unknown format version")
        self.dtype = torch.bfloat16 if array.attrs["dtype"] == "bfloat16" else torch.float32
        self.shape: tuple[int, ...] = array.shape

    @classmethod
    def create(
        cls, path: Path, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        """Create a stream for a model of `dtype`. Half types take bfloat16, for its range."""
        full = dtype == torch.float32
        zarr.create_array(
            path,
            shape=tuple(shape),
            chunks=(1, *shape[1:]),
            # zarr has no bfloat16. To other readers, a missing chunk shows as NaN.
            dtype="float32" if full else "uint16",
            fill_value=float("nan") if full else _BFLOAT16_NAN,
            compressors=[Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes={"format": FORMAT, "dtype": "float32" if full else "bfloat16"},
            overwrite=True,
        )
        return cls(path, device)

    def passes(self, sequences: Sequence[int] | None = None) -> list[Sequence[int]]:
        """Split `sequences`, by default all, into batches."""
        chosen = range(self.shape[0]) if sequences is None else sequences
        return passes(chosen, self.shape[1], self._device)

    def read(self, sequences: Sequence[int]) -> Tensor:
        stored = torch.empty(len(sequences), *self.shape[1:], dtype=self.dtype)
        for sequence, target in zip(sequences, _as_bytes(stored), strict=True):
            # The range counts from the end, and refuses a sequence that isn't there.
            data = read_chunk(self.path, range(self.shape[0])[sequence], len(target))
            if data is None:
                raise self._damaged(f"the chunk of sequence {sequence} is missing or altered")
            target[:] = np.frombuffer(data, np.uint8)
        return stored.to(self._device).float()

    def write(self, sequences: Sequence[int], hidden: Tensor) -> None:
        stored = hidden.to(self.dtype).cpu()
        if not stored.float().sum().isfinite():
            raise GsqflowError(
                f"The hidden states for {self.path.name} hold NaN or infinite values, "
                f"among sequences {list(sequences)}."
            )
        for sequence, row in zip(sequences, _as_bytes(stored), strict=True):
            write_chunk(self.path, sequence, row.tobytes())

    def transform_into(self, target: "Stream", function: Callable[[Tensor], Tensor]) -> None:
        for sequences in self.passes():
            with torch.no_grad(), block_precision(self._device):
                target.write(sequences, function(self.read(sequences)))

    def create_alike(self, path: Path) -> "Stream":
        return Stream.create(path, self.shape, self.dtype, self._device)

    def _damaged(self, reason: str) -> GsqflowError:
        return GsqflowError(
            f"{self.path} is damaged: {reason}. Delete {self.path.parent} and run again; "
            "no layer is retrained."
        )


class ActivationSet:
    """A layer's inputs on both streams, and its targets once some job has computed them."""

    def __init__(self, folder: Path, device: torch.device, streams_differ: bool) -> None:
        """Until a quantized layer has been passed, the streams are equal and stored once."""
        self._device = device
        self.streams_differ = streams_differ
        self.original = Stream(folder / ORIGINAL, device)
        self.quantized = Stream(folder / QUANTIZED, device) if streams_differ else self.original
        self._targets_path = folder / TARGETS

    @contextmanager
    def writing_targets(self) -> Iterator[Stream | None]:
        """Yield a stream to fill with the targets, or None if they exist already."""
        with locked(self._targets_path.with_suffix(".lock")):
            if self._targets_path.exists():
                yield None
                return
            partial = self._targets_path.with_suffix(".partial")
            try:
                yield self.original.create_alike(partial)
                partial.rename(self._targets_path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def targets(self, block: Callable[[Tensor], Tensor]) -> Stream:
        """Return the original block's outputs, computing them only if no job has yet."""
        with self.writing_targets() as stream:
            if stream is not None:
                self.original.transform_into(stream, block)
        return Stream(self._targets_path, self._device)
