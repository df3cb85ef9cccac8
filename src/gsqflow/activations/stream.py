"""A tensor for each sequence, on disk: one zarr array, one chunk per sequence."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
import zarr
from torch import Tensor
from zarr.codecs import Crc32cCodec

from gsqflow.activations import int8
from gsqflow.activations.arrays import SIDE
from gsqflow.activations.chunks import chunk_path, read_chunk, write_chunk
from gsqflow.activations.overlap import Background
from gsqflow.device import passes
from gsqflow.errors import GsqflowError

FORMAT, INT8_FORMAT = 1, 2
_BFLOAT16_NAN = 0x7FC0


def _as_bytes(hidden: Tensor) -> np.ndarray:
    return hidden.flatten(1).contiguous().view(torch.uint8).numpy()


def _row_sums(stored: Tensor) -> Tensor:
    words = stored if stored.dtype == torch.uint8 else stored.contiguous().view(torch.int16)
    return (words.sum(-1) % (1 << 24)).float()


class Stream:
    """An array with sequences first, such as hidden states of `[sequences, length, width]`."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self.device = path, device
        try:
            array = zarr.open_array(path, mode="r")
        except (OSError, ValueError) as error:
            raise self._damaged(str(error)) from error
        if array.attrs.get("format") not in (FORMAT, INT8_FORMAT):
            raise self._damaged("it has an unknown format version")
        self.dtype = torch.bfloat16 if array.attrs["dtype"] == "bfloat16" else torch.float32
        self.in_int8 = array.attrs["format"] == INT8_FORMAT
        self.stored_type = torch.uint8 if self.in_int8 else self.dtype
        self.stored_shape: tuple[int, ...] = array.shape
        self.shape = (*array.shape[:-1], cast(int, array.attrs.get("width", array.shape[-1])))
        self._verified: set[int] = set()
        self._behind = Background(device)

    @classmethod
    def create(
        cls,
        path: Path,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        in_int8: bool = False,
    ) -> Self:
        """Create a stream for a model of `dtype`. Half types take bfloat16, for its range."""
        full = dtype == torch.float32
        attributes: dict[str, Any] = {"format": FORMAT, "dtype": "float32" if full else "bfloat16"}
        # zarr has no bfloat16. To other readers, a missing chunk shows as NaN.
        stored, fill = ("float32", float("nan")) if full else ("uint16", _BFLOAT16_NAN)
        if in_int8:
            attributes |= {"format": INT8_FORMAT, "width": shape[-1]}
            shape, stored, fill = (*shape[:-1], int8.row_bytes(shape[-1])), "uint8", 0xFF
        zarr.create_array(
            path,
            shape=tuple(shape),
            chunks=(1, *shape[1:]),
            dtype=stored,
            fill_value=fill,
            compressors=[Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes=attributes,
            overwrite=True,
        )
        return cls(path, device)

    @property
    def sequence_bytes(self) -> int:
        return math.prod(self.stored_shape[1:]) * self.stored_type.itemsize

    def encode(self, values: Tensor) -> Tensor:
        return int8.encode(values) if self.in_int8 else values.to(self.dtype)

    def decode(self, stored: Tensor) -> Tensor:
        """Return the values in some floating-point type."""
        return int8.decode(stored, self.shape[-1]) if self.in_int8 else stored

    def passes(self, sequences: Sequence[int] | None = None) -> list[Sequence[int]]:
        """Split `sequences`, by default all, into batches."""
        chosen = range(self.shape[0]) if sequences is None else sequences
        return passes(chosen, self.shape[1], self.device)

    def read(self, sequences: Sequence[int]) -> Tensor:
        return self.on_device(self.read_stored(sequences))

    def on_device(self, stored: Tensor) -> Tensor:
        return self.decode(stored.to(self.device, non_blocking=True)).float()

    def read_stored(self, sequences: Sequence[int]) -> Tensor:
        """Return the sequences on the host, as stored, and pinned if they are bound for a GPU."""
        shape, pinned = (len(sequences), *self.stored_shape[1:]), self.device.type == "cuda"
        stored = torch.empty(shape, dtype=self.stored_type, pin_memory=pinned)
        for sequence, target in zip(sequences, _as_bytes(stored), strict=True):
            # Once is enough: a checksum holds the interpreter lock, which training needs.
            if not read_chunk(self._chunk(sequence), target, verify=sequence not in self._verified):
                raise self._damaged(f"the chunk of sequence {sequence} is missing or altered")
            self._verified.add(sequence)
        return stored

    def read_rows(self, sequence: int, rows: Tensor, sums: Tensor) -> Tensor:
        """Read only some tokens of a sequence, checked against their `row_sums`."""
        try:
            shape = self.shape[1], self.sequence_bytes // self.shape[1]
            chunk = np.memmap(self._chunk(sequence), np.uint8, "r", shape=shape)
        except (OSError, ValueError):
            raise self._damaged(f"the chunk of sequence {sequence} is missing or cut") from None
        stored = torch.from_numpy(chunk[rows.cpu().numpy()]).view(self.stored_type).to(self.device)
        if not torch.equal(_row_sums(stored), sums):
            raise self._damaged(f"the chunk of sequence {sequence} is altered")
        return self.decode(stored).float()

    def row_sums(self, values: Tensor) -> Tensor:
        """Return a checksum of each token's values as stored, small enough for a float32."""
        return _row_sums(self.encode(values))

    def write(self, sequences: Sequence[int], values: Tensor, name: str) -> None:
        """`name` says what the values are, should they not be finite."""
        stored = self.encode(values)
        if not (values if self.in_int8 else stored).sum(dtype=torch.float32).isfinite():
            raise GsqflowError(
                f"{name} holds NaN or infinite values, among sequences {list(sequences)}."
            )
        self._behind.run(partial(self._write_chunks, sequences, stored.cpu()))

    def writing(self) -> AbstractContextManager[object]:
        """Within this, `write` may return before its chunks are on disk."""
        return self._behind

    def _write_chunks(self, sequences: Sequence[int], stored: Tensor) -> None:
        for sequence, row in zip(sequences, _as_bytes(stored), strict=True):
            write_chunk(self._chunk(sequence), row)

    def _chunk(self, sequence: int) -> Path:
        # The range counts from the end, and refuses a sequence that isn't there.
        return chunk_path(self.path, range(self.shape[0])[sequence], len(self.shape))

    def _damaged(self, reason: str) -> GsqflowError:
        folder = self.path.parents[2 if self.path.parent.name == SIDE else 0]
        return GsqflowError(
            f"{self.path} is damaged: {reason}. Delete {folder} and run again; "
            "no layer is retrained."
        )
