"""What the readers of all file types share."""

from collections.abc import Iterator
from typing import Any, TextIO

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable

Records = Iterator[tuple[str, Any]]  # each with its place, for messages


def too_long(place: str) -> GsqflowError:
    return GsqflowError(
        f"{place}: a record may have {limits.RECORD_CHARACTERS:,} characters at most. Split this "
        "one, or save it as a .txt file, which may have any length."
    )


def numbered_lines(path: Readable, file: TextIO) -> Iterator[tuple[int, str]]:
    number = 0
    while line := file.readline(limits.RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > limits.RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield number, line


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Turn a typed table's null cells into empty text, and drop the null fields inside cells."""
    return {name: "" if value is None else _stated(value) for name, value in row.items()}


def _stated(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _stated(inner) for name, inner in value.items() if inner is not None}
    return list(map(_stated, value)) if isinstance(value, list) else value
