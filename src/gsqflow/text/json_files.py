"""The records of .jsonl and .json files."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, TextIO

import ijson

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable, open_text
from gsqflow.json_values import TOO_DEEP, Number, parse_json
from gsqflow.text.records import Records, numbered_lines, too_long

MARK = "\ufeff"  # of byte order, which files that were joined have in their midst
BUFFER = 1 << 20  # large, since the parser scans an unfinished string again after each
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def json_lines(path: Readable) -> Records:
    with open_text(path) as file:
        for number, line in numbered_lines(path, file):
            if not line.strip().lstrip(MARK):
                continue
            try:
                value = parse_json(line.lstrip(MARK), with_digits=True)
            except ValueError as error:
                raise GsqflowError(
                    f"{path}, line {number}: not valid JSON ({error}). "
                    "Each line must hold one whole object."
                ) from error
            yield f"{path}, line {number}", value


def json_document(path: Readable) -> Records:
    """Read an array, `{"data": [...]}`, or objects that follow each other."""
    if _has_a_record_a_line(path):  # as the .json files of C4 have
        yield from json_lines(path)
        return
    with open_text(path) as file:
        stream = _Stream(path, file)
        try:
            prefix = _prefix_of_records(ijson.parse(stream.events()))
            for record in ijson.items(ijson.parse(stream.events()), prefix):
                yield stream.place, record
                stream.next_record()
        except (ijson.JSONError, ValueError) as error:
            if isinstance(error, UnicodeDecodeError) and not stream.is_parsing:
                raise
            reason = str(error).partition("\n")[0].rstrip(".")
            raise GsqflowError(f"{stream.place}: not valid JSON ({reason}).") from error


def _has_a_record_a_line(path: Readable) -> bool:
    with open_text(path) as file, suppress(ValueError):
        while (line := file.readline(limits.RECORD_CHARACTERS)).isspace():
            pass
        return line.lstrip().startswith("{") and not _is_wrapper(parse_json(line))
    return False


def _is_wrapper(value: dict[str, Any]) -> bool:
    return isinstance(value.get("data"), list) and "text" not in value


def _prefix_of_records(events: Iterator[tuple[str, str, Any]]) -> str:
    """Return where the records lie, in ijson's notation."""
    for prefix, event, _ in events:
        if event == "start_array" and prefix in ("", "data"):
            return f"{prefix}.item".lstrip(".")
        if prefix == "text" or (not prefix and event not in ("start_map", "map_key")):
            break
    return ""


class _Stream:
    """A file as ijson reads it, held to the limits on a record's size and nesting."""

    def __init__(self, path: Readable, file: TextIO) -> None:
        self._path, self._file = path, file
        self._record, self._characters = 1, 0
        self.is_parsing = False  # and not decoding the file

    @property
    def place(self) -> str:
        return f"{self._path}, record {self._record}"

    def next_record(self) -> None:
        self._record, self._characters = self._record + 1, 0

    def read(self, size: int) -> bytes:
        self.is_parsing = False
        text = self._file.read(size)
        self.is_parsing = True
        self._characters += len(text)
        if self._characters > limits.RECORD_CHARACTERS:
            raise too_long(self.place)
        return text.encode()

    def events(self) -> Iterator[tuple[str, Any]]:
        """Yield them from the file's start."""
        self._file.seek(0)
        self._characters = depth = 0
        for event, value in ijson.basic_parse(self, buf_size=BUFFER, multiple_values=True):
            depth += _DEPTH_CHANGES.get(event, 0)
            if depth > limits.NESTING:
                raise ValueError(TOO_DEEP)
            yield event, Number(str(value)) if isinstance(value, Decimal) else value
