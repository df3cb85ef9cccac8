"""The records of .jsonl and .json files."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import ijson

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable, open_text
from gsqflow.json_values import TOO_DEEP, Number, parse_json
from gsqflow.text.records import Records, numbered_lines, too_long

BYTE_ORDER_MARK = "\ufeff"  # which files that were joined have in their midst
BUFFER = 1 << 20  # large, since the parser scans an unfinished string again after each
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def json_lines(path: Readable) -> Records:
    with open_text(path) as file:
        for number, line in numbered_lines(path, file):
            if not (text := line.lstrip(BYTE_ORDER_MARK).strip()):
                continue
            try:
                value = parse_json(text, with_digits=True)
            except ValueError as error:
                raise GsqflowError(
                    f"{path}, line {number}: not valid JSON ({error}). "
                    "Each line must hold one whole object."
                ) from error
            yield f"{path}, line {number}", value


def json_document(path: Readable) -> Records:
    """Stream an array, `{"data": [...]}`, or values that follow each other, as in C4's files."""
    stream = _Stream(path)
    try:
        prefix = _prefix_of_records(ijson.parse(_Stream(path).events()))
        for record in ijson.items(ijson.parse(stream.events(prefix)), prefix):
            yield stream.place, record
            stream.next_record()
    except (ijson.JSONError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise GsqflowError(
            f"{stream.place}: not valid JSON ({reason}). A .json file must be strict JSON, "
            "without `NaN` or comments. If each line is a record, name the file .jsonl."
        ) from error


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

    def __init__(self, path: Readable) -> None:
        self._path, self._record, self._characters = path, 1, 0

    @property
    def place(self) -> str:
        return f"{self._path}, record {self._record}"

    def next_record(self) -> None:
        self._record, self._characters = self._record + 1, 0

    def events(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the parser's events. `prefix` says where the records lie, once that is known."""
        depth = 0
        for event, value in ijson.basic_parse(ijson.from_iter(self._utf8()), multiple_values=True):
            depth += _DEPTH_CHANGES.get(event, 0)
            if depth > limits.NESTING:
                raise ValueError(TOO_DEEP)
            if (prefix, depth, event, value) == ("data.item", 1, "map_key", "text"):
                raise GsqflowError(
                    f'{self._path}: the text could be in "data" or in "text". Rename the other '
                    "one. If each line is a record, name the file .jsonl."
                )
            yield event, Number(str(value)) if isinstance(value, Decimal) else value

    def _utf8(self) -> Iterator[bytes]:
        with open_text(self._path) as file:
            while text := file.read(BUFFER):
                self._characters += len(text)
                if self._characters > limits.RECORD_CHARACTERS:
                    raise too_long(self.place)
                yield text.encode()
