"""Putting a GGUF file together from another one's metadata, whole or in parts. Free of torch.

Metadata is copied as the bytes that it is, so that keys which gsqflow doesn't know survive.
"""

import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.gguf.header import ALIGNMENT, TensorPlace, part_name, part_paths, read_header

VERSION = 3
COPIED_AT_ONCE = 1 << 26
_KINDS = {"H": 2, "I": 4, "i": 5}  # GGUF's numbers for these types of `struct`

Entries = Mapping[str, bytes]
Data = Callable[[], Iterable[bytes]]  # yields some contents, a portion at a time


@dataclass(frozen=True)
class FileTensor:
    name: str
    type_number: int
    shape: list[int]
    size: int
    read: Data


def copied(name: str, place: TensorPlace) -> FileTensor:
    return FileTensor(name, place.type_number, place.shape, place.size, partial(_data, place))


def number_entry(code: str, value: int) -> bytes:
    return struct.pack(f"<I{code}", _KINDS[code], value)


def with_file_type(entries: Entries, file_type: int) -> Entries:
    return {**entries, "general.file_type": number_entry("I", file_type)}


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def file_bytes(entries: Entries, tensors: Sequence[FileTensor]) -> int:
    return len(_header(entries, tensors)) + sum(padded(each.size) for each in tensors)


def file_data(entries: Entries, tensors: Sequence[FileTensor]) -> Iterator[bytes]:
    yield _header(entries, tensors)
    for tensor in tensors:
        size = 0
        for portion in tensor.read():
            size += len(portion)
            yield portion
        if size != tensor.size:
            raise GsqflowError(f"{tensor.name} doesn't have the size that its shape implies.")
        yield bytes(padded(size) - size)


def write_file(path: Path, entries: Entries, tensors: Sequence[FileTensor]) -> None:
    with path.open("wb") as file:
        file.writelines(file_data(entries, tensors))


def merge_parts(first: Path, target: Path) -> None:
    """A file in one part is copied as it is."""
    if len(part_paths(first)) == 1:
        shutil.copyfile(first, target)
        return
    header = read_header(first)
    write_file(target, header.entries, [copied(*each) for each in header.tensors.items()])


def split_parts(source: Path, stem: str, most_bytes: int) -> dict[str, Data]:
    """Return parts by name. Only a single tensor, or the metadata, may exceed `most_bytes`."""
    header = read_header(source)

    def entries(number: int, count: int) -> Entries:
        return ({} if number else header.entries) | {
            "split.no": number_entry("H", number),
            "split.count": number_entry("H", count),
            "split.tensors.count": number_entry("i", len(header.tensors)),
        }

    parts: list[list[FileTensor]] = [[]]
    for tensor in (copied(*each) for each in header.tensors.items()):
        # Only the first part, which has the metadata, may go without a tensor.
        may_end = bool(parts[-1]) or len(parts) == 1
        if may_end and file_bytes(entries(len(parts) - 1, 0), [*parts[-1], tensor]) > most_bytes:
            parts.append([])
        parts[-1].append(tensor)
    return {
        part_name(stem, number, len(parts)): partial(file_data, entries(number, len(parts)), own)
        for number, own in enumerate(parts)
    }


def _header(entries: Entries, tensors: Sequence[FileTensor]) -> bytes:
    # Every file that we write has the usual alignment.
    kept = {key: value for key, value in entries.items() if key != "general.alignment"}
    fields = [b"GGUF", struct.pack("<IQQ", VERSION, len(tensors), len(kept))]
    fields += [_string(key) + value for key, value in kept.items()]
    offset = 0
    for each in tensors:
        rank = len(each.shape)
        numbers = struct.pack(f"<I{rank}QIQ", rank, *each.shape[::-1], each.type_number, offset)
        fields.append(_string(each.name) + numbers)
        offset += padded(each.size)
    header = b"".join(fields)
    return header.ljust(padded(len(header)), b"\0")


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _data(place: TensorPlace) -> Iterator[bytes]:
    with place.path.open("rb") as file:
        file.seek(place.start)
        for done in range(0, place.size, COPIED_AT_ONCE):
            yield file.read(min(COPIED_AT_ONCE, place.size - done))
