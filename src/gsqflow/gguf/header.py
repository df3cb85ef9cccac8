"""Where a GGUF file keeps its tensors. The library's reader takes seconds, and refuses Q2_0."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TYPE_NAMES, TYPES

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
READ_AT_ONCE = 1 << 23  # larger buffers come straight from the system, which is slow
LONGEST_STRING = 1 << 26
VERSION = 3
ALIGNMENT = 32  # of a header's end and of each tensor, unless a file says otherwise


@dataclass(frozen=True)
class TensorPlace:
    type_number: int
    shape: list[int]  # outputs first, as in torch
    start: int
    size: int
    path: Path  # of the part that holds it

    @property
    def rows(self) -> int:
        """A stack of matrices counts as one long one, and a vector as a column."""
        return math.prod(self.shape[:-1] or self.shape)

    def read(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, READ_AT_ONCE):
                yield file.read(min(READ_AT_ONCE, self.size - done))


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]  # other than arrays
    tensors: dict[str, TensorPlace]
    entries: dict[str, bytes]  # every value as it is stored, from its type on
    version: int
    alignment: int
    parts: list[Path]  # the file itself, or all parts of a split one


def part_name(stem: str, number: int, count: int) -> str:
    """Name a split file's part as llama.cpp looks for it. `number` counts from 0."""
    return f"{stem}-{number + 1:05d}-of-{count:05d}.gguf"


def read_header(path: Path) -> Header:
    """Read the header of a file. Given a split file's first part, it has all parts' tensors."""
    first = _read_part(path)
    tensors, parts = dict(first.tensors), _part_paths(path, first)
    for part in parts[1:]:
        tensors |= _read_part(part).tensors
    if len(tensors) != first.values.get("split.tensors.count", len(tensors)):
        raise GsqflowError(f"The parts of {path} don't belong together.")
    return replace(first, tensors=tensors, parts=parts)


def decoded(entry: bytes) -> Any:
    """Return the value that one of a header's `entries` holds."""
    file = BytesIO(entry)
    return _value(file, _number(file, "I"))


def type_name(tensor: TensorPlace) -> str:
    """Name a tensor's type, by our table first, which has one that the library lacks."""
    from gguf import GGMLQuantizationType  # late, for it imports numpy

    number = tensor.type_number
    return TYPE_NAMES[number].upper() if number in TYPE_NAMES else GGMLQuantizationType(number).name


def _part_paths(path: Path, first: Header) -> list[Path]:
    count = first.values.get("split.count", 1)
    if not isinstance(count, int) or count < 2:
        return [path]
    stem = path.name.removesuffix(part_name("", 0, count))
    if first.values.get("split.no") or stem == path.name:
        raise GsqflowError(
            f"{path} is one of {count} parts. Name the first, which must end in "
            f"{part_name('', 0, count)}."
        )
    return [path.with_name(part_name(stem, number, count)) for number in range(count)]


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            header = _parse(file, path)
    except OSError as error:
        raise GsqflowError(f"Can't read {path}: {error.strerror}.") from error
    except (
        struct.error,
        ValueError,
        KeyError,
        TypeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise GsqflowError(f"{path} is not a GGUF file that can be read: {error}") from error
    if any(place.start + place.size > path.stat().st_size for place in header.tensors.values()):
        raise GsqflowError(f"{path} is cut short.")
    return header


def _parse(file: BinaryIO, path: Path) -> Header:
    if file.read(4) != b"GGUF" or (version := _number(file, "I")) not in (2, VERSION):
        raise ValueError("it doesn't begin as one of version 2 or 3 does")
    tensor_count, value_count = _number(file, "Q"), _number(file, "Q")
    values, entries, listed = {}, {}, {}
    for _ in range(value_count):
        key, start = _string(file), file.tell()
        values[key] = _value(file, _number(file, "I"))
        length = file.tell() - start
        file.seek(start)
        entries[key] = file.read(length)
    for _ in range(tensor_count):
        name, shape = _string(file), [_number(file, "Q") for _ in range(_number(file, "I"))][::-1]
        listed[name] = _number(file, "I"), shape, _number(file, "Q")
    alignment = values.get("general.alignment", ALIGNMENT)
    data = file.tell() + -file.tell() % alignment
    tensors = {
        name: TensorPlace(kind, shape, data + offset, _size(kind, math.prod(shape)), path)
        for name, (kind, shape, offset) in listed.items()
    }
    single = {key: value for key, value in values.items() if not isinstance(value, list)}
    return Header(single, tensors, entries, version, alignment, [path])


def _size(kind: int, weights: int) -> int:
    if kind in TYPE_NAMES:
        return TYPES[TYPE_NAMES[kind]].bytes_for(weights)
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # late, for it imports numpy

    block, size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
    return weights // block * size


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]


def _string(file: BinaryIO, errors: str = "replace") -> str:
    if (length := _LENGTH.unpack(file.read(8))[0]) > LONGEST_STRING:
        raise ValueError("a text in it has an impossible length")
    return file.read(length).decode(errors=errors)


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return _string(file)
    if kind != _ARRAY:
        return _number(file, _NUMBERS[kind])
    inner, count = _number(file, "I"), _number(file, "Q")
    if inner == _STRING:  # a token needn't be whole characters, and may have to be written again
        return [_string(file, "surrogateescape") for _ in range(count)]
    if inner == _ARRAY:
        return [_value(file, inner) for _ in range(count)]
    if count > LONGEST_STRING:
        raise ValueError("a list in it has an impossible length")
    numbers = struct.Struct(f"<{count}{_NUMBERS[inner]}")
    return list(numbers.unpack(file.read(numbers.size)))
