"""Writing safetensors shards one tensor at a time; the library's writer holds a shard whole."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.files import write_json
from gsqflow.models.experts.joint import joint_key, usual_keys
from gsqflow.models.experts.routed import Experts
from gsqflow.models.sources.checkpoint import TYPE_NAMES, TYPES, Checkpoint
from gsqflow.models.sources.model_files import INDEX, MODEL_FILE

SHARD_BYTES = 2 << 30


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


def stored_entry(key: str, checkpoint: Checkpoint, source: str, rows: range | None = None) -> Entry:
    """Return an entry with the very bytes of a stored tensor, or of some of its rows."""
    stored = checkpoint.stored[source]
    shape = [len(rows), *stored.shape[1:]] if rows else stored.shape
    return Entry(key, stored.dtype, shape, lambda: [checkpoint.read_stored(source, rows)])


def exported_entries(
    checkpoint: Checkpoint, keys: Mapping[str, str], experts: Experts | None = None
) -> list[Entry]:
    """Return all that is stored for some tensors, given the export's key for each.

    Interleaved experts (gpt-oss's) are joined, as vLLM takes them.
    """
    entries = [
        stored_entry(key + part.removeprefix(name), checkpoint, part)
        for name, key in keys.items()
        for part in checkpoint.parts(name)
    ]
    if not experts or not experts.layout.is_interleaved:
        return entries
    by_key, joined = {entry.key: entry for entry in entries}, []
    for key in dict.fromkeys(map(joint_key, by_key)):
        parts = [by_key[part] for part in usual_keys(key)]
        entry = replace(parts[0], key=key)
        if len(parts) > 1:
            shape = [len(parts) * entry.shape[0], *entry.shape[1:]]
            entry = replace(entry, shape=shape, read=partial(_interleaved, parts))
        joined.append(entry)
    return joined


def _interleaved(parts: Sequence[Entry]) -> Iterator[Tensor]:
    yield torch.stack([torch.cat([*part.read()]) for part in parts], dim=1).flatten(0, 1)


def dense_entry(
    key: str, dtype: torch.dtype, shape: list[int], read: Callable[[], Iterable[Tensor]]
) -> Entry:
    """Return an entry of dequantized weights, rounded to `dtype`."""
    return Entry(key, TYPE_NAMES[dtype], shape, lambda: map(partial(_rounded, key, dtype), read()))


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
