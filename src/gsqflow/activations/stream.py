"""A tensor for each sequence, on disk: one zarr array, one chunk per sequence."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import zarr
from torch import Tensor
from zarr.codecs import Crc32cCodec

from gsqflow.activations.arrays import SIDE
from gsqflow.activations.chunks import chunk_path, read_chunk, write_chunk
from gsqflow.device import passes
from gsqflow.errors import GsqflowError

FORMAT = 1
_BFLOAT16_NAN = 0x7FC0


def _as_bytes(hidden: Tensor) -> np.ndarray:
    return hidden.flatten(1).contiguous().view(torch.uint8).numpy()


class Stream:
    """An array with sequences first, such as hidden states of `[sequences, length, width]`."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self.device = path, device
        try:
            array = zarr.open_array(path, mode="r")
        except (OSError, ValueError) as error:
            raise self._damaged(str(error)) from error
        if array.attrs.get("format") != FORMAT:
            raise self._damaged("it has an unknown format version")
        self.dtype = torch.bfloat16 if array.attrs["dtype"] == "bfloat16" else torch.float32
        self.shape: tuple[int, ...] = array.shape
        self._verified: set[int] = set()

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

    @property
    def sequence_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def passes(self, sequences: Sequence[int] | None = None) -> list[Sequence[int]]:
        """Split `sequences`, by default all, into batches."""
        chosen = range(self.shape[0]) if sequences is None else sequences
        return passes(chosen, self.shape[1], self.device)

    def read(self, sequences: Sequence[int]) -> Tensor:
        return self.read_stored(sequences).to(self.device, non_blocking=True).float()

    def read_stored(self, sequences: Sequence[int]) -> Tensor:
        """Return the sequences on the host, as stored, and pinned if they are bound for a GPU."""
        pinned = self.device.type == "cuda"
        stored = torch.empty(len(sequences), *self.shape[1:], dtype=self.dtype, pin_memory=pinned)
        for sequence, target in zip(sequences, _as_bytes(stored), strict=True):
            # Once is enough: a checksum holds the interpreter lock, which training needs.
            if not read_chunk(self._chunk(sequence), target, verify=sequence not in self._verified):
                raise self._damaged(f"the chunk of sequence {sequence} is missing or altered")
            self._verified.add(sequence)
        return stored

    def read_rows(self, sequence: int, rows: Tensor, sums: Tensor) -> Tensor:
        """Read only some tokens of a sequence, checked against their `row_sums`."""
        try:
            shape = self.shape[1], self.shape[2] * self.dtype.itemsize
            chunk = np.memmap(self._chunk(sequence), np.uint8, "r", shape=shape)
        except (OSError, ValueError):
            raise self._damaged(f"the chunk of sequence {sequence} is missing or cut") from None
        stored = torch.from_numpy(chunk[rows.cpu().numpy()]).view(self.dtype).to(self.device)
        if not torch.equal(self.row_sums(stored), sums):
            raise self._damaged(f"the chunk of sequence {sequence} is altered")
        return stored.float()

    def row_sums(self, values: Tensor) -> Tensor:
        """Return a checksum of each token's values as stored, small enough for a float32."""
        return (values.to(self.dtype).contiguous().view(torch.int16).sum(-1) % (1 << 24)).float()

    def write(self, sequences: Sequence[int], values: Tensor, name: str) -> None:
        """`name` says what the values are, should they not be finite."""
        stored = values.to(self.dtype)
        if not stored.sum(dtype=torch.float32).isfinite():
            raise GsqflowError(
                f"{name} holds NaN or infinite values, among sequences {list(sequences)}."
            )
        for sequence, row in zip(sequences, _as_bytes(stored.cpu()), strict=True):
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
