"""Writing safetensors shards one tensor at a time; the library's writer holds a shard whole."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.files import write_json
from gsqflow.models.sources.checkpoint import TYPES, Checkpoint
from gsqflow.models.sources.model_files import INDEX, MODEL_FILE

SHARD_BYTES = 2 << 30
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


@dataclass(frozen=True)
class Entry:
    key: str
    dtype: str  # as safetensors names it, such as BF16 or F8_E4M3
    shape: list[int]
    read: Callable[[], Iterable[Tensor]]  # the tensor, in parts along its first dimension

    @property
    def item_bytes(self) -> int:
        return TYPES[self.dtype].itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def stored_entry(key: str, checkpoint: Checkpoint, source: str) -> Entry:
    """Return an entry with the very bytes of a stored tensor."""
    stored = checkpoint.stored[source]
    return Entry(key, stored.dtype, stored.shape, lambda: [checkpoint.read_stored(source)])


def dense_entry(
    key: str, dtype: torch.dtype, shape: list[int], read: Callable[[], Iterable[Tensor]]
) -> Entry:
    """Return an entry of dequantized weights, rounded to `dtype`."""
    return Entry(key, _TYPE_NAMES[dtype], shape, lambda: map(partial(_rounded, key, dtype), read()))


def _rounded(key: str, dtype: torch.dtype, weights: Tensor) -> Tensor:
    if not (rounded := weights.to(dtype)).isfinite().all():
        raise GsqflowError(f"{key} overflows {dtype} when it is dequantized.")
    return rounded


def write_weights(entries: Iterable[Entry], folder: Path) -> None:
    shards: list[list[Entry]] = [[]]
    room = SHARD_BYTES
    for entry in entries:
        if shards[-1] and entry.size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(entry)
        room -= entry.size
    if len(shards) == 1:
        write_file(shards[0], folder / MODEL_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_file(shard, folder / name)
        weight_map |= {entry.key: name for entry in shard}
    total = sum(entry.size for shard in shards for entry in shard)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_file(entries: list[Entry], path: Path) -> None:
    # Wider types go first, which keeps every tensor aligned.
    ordered = sorted(entries, key=lambda entry: (-entry.item_bytes, entry.dtype, entry.key))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in ordered:
        offsets = [end, end := end + entry.size]
        header[entry.key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in ordered:
            parts = (part.cpu().contiguous().flatten().view(torch.uint8) for part in entry.read())
            if sum(file.write(part.numpy().data) for part in parts) != entry.size:
                raise GsqflowError(f"{entry.key} doesn't have the size that its shape implies.")
