"""A GGUF file as a description, from which it is written whole or in parts. Free of torch.

Metadata is copied as the bytes that it is, so that keys which gsqflow doesn't know survive.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from gsqflow.errors import GsqflowError
from gsqflow.gguf.header import ALIGNMENT, VERSION, TensorPlace, decoded, part_name, read_header

# GGUF's numbers for these types of `struct`, and for texts and lists.
_VALUE_TYPES = {"H": 2, "I": 4, "i": 5, "f": 6, "?": 7, "text": 8, "list": 9}

Data = Callable[[], Iterable[bytes]]  # yields some contents, a chunk at a time


class Signed(int):
    """A number to store as int32, where any other integer is stored as uint32."""


@dataclass(frozen=True)
class FileTensor:
    type_number: int
    shape: list[int]
    size: int
    read: Data


@dataclass(frozen=True)
class GgufFile:
    """No tensor is read before the file is written, and then one at a time."""

    entries: Mapping[str, bytes]  # the metadata, as in `Header`
    tensors: Mapping[str, FileTensor | TensorPlace]
    version: int = VERSION
    alignment: int = ALIGNMENT

    @classmethod
    def open(cls, path: Path) -> Self:
        """Describe a file as it is, or a split one as its parts would be once merged."""
        header = read_header(path)
        file = cls(header.entries, header.tensors, header.version, header.alignment)
        return file.normalized() if len(header.parts) > 1 else file

    def normalized(self) -> Self:
        """Return the file in today's version and the usual alignment, with no notes of a split."""
        entries = {
            key: value
            for key, value in self.entries.items()
            if key != "general.alignment" and not key.startswith("split.")
        }
        return type(self)(entries, self.tensors)

    def with_file_type(self, file_type: int) -> Self:
        return self.with_values({"general.file_type": file_type})

    def value(self, key: str, default: Any = None) -> Any:
        return decoded(self.entries[key]) if key in self.entries else default

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return the file with these values in its metadata. None deletes a key."""
        entries = dict(self.entries)
        for key, value in values.items():
            if value is None:
                entries.pop(key, None)
            else:
                entries[key] = _encoded(value)
        return replace(self, entries=entries)

    @property
    def size(self) -> int:
        sizes = (padded(tensor.size, self.alignment) for tensor in self.tensors.values())
        return len(self._header()) + sum(sizes)

    def data(self) -> Iterator[bytes]:
        yield self._header()
        for name, tensor in self.tensors.items():
            size = 0
            for chunk in tensor.read():
                size += len(chunk)
                yield chunk
            if size != tensor.size:
                raise GsqflowError(f"{name} doesn't have the size that its shape implies.")
            yield bytes(padded(size, self.alignment) - size)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.data())

    def _header(self) -> bytes:
        fields = [b"GGUF", struct.pack("<IQQ", self.version, len(self.tensors), len(self.entries))]
        fields += [_string(key) + value for key, value in self.entries.items()]
        offset = 0
        for name, tensor in self.tensors.items():
            rank, sides = len(tensor.shape), tensor.shape[::-1]
            numbers = struct.pack(f"<I{rank}QIQ", rank, *sides, tensor.type_number, offset)
            fields.append(_string(name) + numbers)
            offset += padded(tensor.size, self.alignment)
        header = b"".join(fields)
        return header.ljust(padded(len(header), self.alignment), b"\0")


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def split_parts(source: Path, stem: str, most_bytes: int) -> dict[str, Data]:
    """Return parts by name. Only a single tensor, or the metadata, may exceed `most_bytes`."""
    whole = GgufFile.open(source).normalized()

    def part(number: int, count: int, names: list[str]) -> GgufFile:
        entries = {
            **({} if number else whole.entries),
            "split.no": _entry("H", number),
            "split.count": _entry("H", count),
            "split.tensors.count": _entry("i", len(whole.tensors)),
        }
        return GgufFile(entries, {name: whole.tensors[name] for name in names})

    parts: list[list[str]] = [[]]
    for name in whole.tensors:
        # Only the first part, which has the metadata, may go without a tensor.
        may_end = bool(parts[-1]) or len(parts) == 1
        if may_end and part(len(parts) - 1, 0, [*parts[-1], name]).size > most_bytes:
            parts.append([])
        parts[-1].append(name)
    return {
        part_name(stem, number, len(parts)): part(number, len(parts), names).data
        for number, names in enumerate(parts)
    }


def _encoded(value: Any) -> bytes:
    if isinstance(value, list):  # whose items state their type once
        items = list(map(_encoded, value))
        opening = struct.pack("<I4sQ", _VALUE_TYPES["list"], items[0][:4], len(items))
        return opening + b"".join(item[4:] for item in items)
    if isinstance(value, str):
        return struct.pack("<I", _VALUE_TYPES["text"]) + _string(value)
    return _entry({bool: "?", int: "I", Signed: "i", float: "f"}[type(value)], value)


def _entry(code: str, value: float) -> bytes:
    return struct.pack(f"<I{code}", _VALUE_TYPES[code], value)


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data
