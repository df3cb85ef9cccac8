"""Where a GGUF file keeps its tensors. The library's reader takes seconds, and refuses Q2_0."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TYPE_NAMES, TYPES

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
LONGEST_STRING = 1 << 26


@dataclass(frozen=True)
class TensorPlace:
    type_number: int
    shape: list[int]  # outputs first, as in torch
    start: int
    size: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]  # other than arrays
    tensors: dict[str, TensorPlace]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            header = _parse(file)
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
    if any(each.start + each.size > path.stat().st_size for each in header.tensors.values()):
        raise GsqflowError(f"{path} is cut short.")
    return header


def _parse(file: BinaryIO) -> Header:
    if file.read(4) != b"GGUF" or _number(file, "I") not in (2, 3):
        raise ValueError("it doesn't begin as one of version 2 or 3 does")
    tensor_count, value_count = _number(file, "Q"), _number(file, "Q")
    values = {_string(file): _value(file, _number(file, "I")) for _ in range(value_count)}
    entries = {}
    for _ in range(tensor_count):
        name, shape = _string(file), [_number(file, "Q") for _ in range(_number(file, "I"))][::-1]
        entries[name] = _number(file, "I"), shape, _number(file, "Q")
    data = file.tell() + -file.tell() % values.get("general.alignment", 32)
    tensors = {
        name: TensorPlace(kind, shape, data + offset, _size(kind, math.prod(shape)))
        for name, (kind, shape, offset) in entries.items()
    }
    return Header({key: value for key, value in values.items() if value is not None}, tensors)


def _size(kind: int, weights: int) -> int:
    if kind in TYPE_NAMES:
        return TYPES[TYPE_NAMES[kind]].bytes_for(weights)
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # late, for it imports numpy

    block, size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
    return weights // block * size


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]


def _string(file: BinaryIO) -> str:
    if (length := _number(file, "Q")) > LONGEST_STRING:
        raise ValueError("a text in it has an impossible length")
    return file.read(length).decode(errors="replace")


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return _string(file)
    if kind != _ARRAY:
        return _number(file, _NUMBERS[kind])
    inner, count = _number(file, "I"), _number(file, "Q")
    for _ in range(count):
        _value(file, inner)
    return None
