"""The chunk files of our zarr arrays: one sequence each, followed by its CRC-32C.

They are read and written directly, because zarr's worker threads compete with torch's.
"""

import json
import math
from pathlib import Path

import google_crc32c
import numpy as np

from gsqflow.activations.arrays import SIDE

_CHECKSUM_BYTES = 4
_ITEM_BYTES = {"uint8": 1, "uint16": 2, "float32": 4}


def chunk_path(array: Path, sequence: int, dimensions: int) -> Path:
    return array / f"c.{sequence}{'.0' * (dimensions - 1)}"


def write_chunk(path: Path, data: np.ndarray) -> None:
    with path.open("wb") as file:
        file.writelines([data.data, _checksum(data)])


def read_chunk(path: Path, target: np.ndarray, verify: bool = True) -> bool:
    """Fill the bytes of `target`. Return whether the chunk was there and whole."""
    try:
        with path.open("rb") as file:
            size, rest = file.readinto(target.data), file.read()
    except FileNotFoundError:
        return False
    return size == len(target) and (not verify or rest == _checksum(target))


def side_arrays(array: Path) -> dict[str, Path]:
    """Return the arrays that go with this one. Its metadata lists them, so a loss is noticed."""
    attributes = json.loads((array / "zarr.json").read_bytes())["attributes"]
    return {name: array / SIDE / name for name in attributes.get(SIDE, ())}


def find_chunk_damage(array: Path, thorough: bool) -> str | None:
    """Name the first chunk that is missing or changed. Only `thorough` reads the chunks."""
    try:
        metadata = json.loads((array / "zarr.json").read_bytes())
        sequences, *rest = metadata["shape"]
        size = math.prod(rest) * _ITEM_BYTES[metadata["data_type"]]
        for sequence in range(sequences):
            path = chunk_path(array, sequence, 1 + len(rest))
            whole = path.stat().st_size == size + _CHECKSUM_BYTES
            if not whole or (thorough and not read_chunk(path, np.empty(size, np.uint8))):
                return f"{path} was altered after it was written"
        sides = side_arrays(array).values()
    except FileNotFoundError as error:
        return f"{error.filename} is missing"
    except (ValueError, KeyError, TypeError):
        return f"{array / 'zarr.json'} was altered after it was written"
    return next(filter(None, (find_chunk_damage(side, thorough) for side in sides)), None)


def _checksum(data: np.ndarray) -> bytes:
    return google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")
