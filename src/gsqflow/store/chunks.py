"""The chunk files of our zarr arrays: one sequence each, followed by its CRC-32C.

They are read and written directly, because zarr's worker threads compete with torch's.
"""

import json
import math
from pathlib import Path

import google_crc32c

_CHECKSUM_BYTES = 4
_ITEM_BYTES = {"uint16": 2, "float32": 4}


def write_chunk(array: Path, sequence: int, data: bytes) -> None:
    _path(array, sequence).write_bytes(data + _checksum(data))


def read_chunk(array: Path, sequence: int, size: int) -> bytes | None:
    """Return the chunk's `size` bytes, or None if it is missing or damaged."""
    try:
        chunk = _path(array, sequence).read_bytes()
    except FileNotFoundError:
        return None
    data = chunk[:size]
    return data if len(data) == size and chunk[size:] == _checksum(data) else None


def find_chunk_damage(array: Path, thorough: bool) -> str | None:
    """Name the first chunk that is missing or changed. Only `thorough` reads the chunks."""
    try:
        metadata = json.loads((array / "zarr.json").read_bytes())
        sequences, *rest = metadata["shape"]
        size = math.prod(rest) * _ITEM_BYTES[metadata["data_type"]]
        for sequence in range(sequences):
            path = _path(array, sequence)
            whole = path.stat().st_size == size + _CHECKSUM_BYTES
            if not whole or (thorough and read_chunk(array, sequence, size) is None):
                return f"{path} was altered after it was written"
    except FileNotFoundError as error:
        return f"{error.filename} is missing"
    except (ValueError, KeyError, TypeError):
        return f"{array / 'zarr.json'} was altered after it was written"
    return None


def _path(array: Path, sequence: int) -> Path:
    return array / f"c.{sequence}.0.0"


def _checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")
