"""The records in a local file, each with its place for messages. Nothing is read whole."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.files import open_text

Records = Iterator[tuple[str, Any]]
READ_CHARACTERS = 1 << 20
PARQUET_ROWS = 256
MARK = "\ufeff"  # of byte order, which files that were joined have in their midst
_BETWEEN_VALUES = re.compile(rf"[\s,{MARK}]*")


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_records(path: Path) -> Records:
    return _READERS[format_of(path) or ""](path)


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """In a table, a null is an empty cell."""
    return {name: "" if value is None else value for name, value in row.items()}


def _json_lines(path: Path) -> Records:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip().lstrip(MARK):
                try:
                    yield f"{path}, line {number}", json.loads(line.lstrip(MARK))
                except json.JSONDecodeError as error:
                    raise GsqflowError(
                        f"{path}, line {number}: not valid JSON ({error.msg}). "
                        "Each line must hold one whole object."
                    ) from error


def _json(path: Path) -> Records:
    """Read an array, or values that follow each other, as in the .json files of C4."""
    decoder = json.JSONDecoder()
    with open_text(path) as file:
        text, start, line = "", 0, 1
        opened = in_array = False
        while True:
            begin = _BETWEEN_VALUES.match(text, start).end()  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, begin), begin
            bracket = "]" if in_array else None if opened else "["
            if text[start : start + 1] == bracket:
                opened, in_array, start = True, not in_array, start + 1
                continue
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # A value that the buffer cuts fails near its end, or within a string.
                cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                if cut and (more := file.read(max(READ_CHARACTERS, len(text) - start))):
                    text, start = text[start:] + more, 0
                    continue
                if start == len(text) and not in_array:
                    return
                line += text.count("\n", start, error.pos)
                raise GsqflowError(f"{path}, line {line}: not valid JSON ({error.msg}).") from error
            for record in [value] if in_array else _unwrapped(value):
                yield f"{path}, line {line}", record
            opened, line, start = True, line + text.count("\n", start, end), end


def _unwrapped(value: Any) -> list[Any]:
    """Return the records in `{"data": [...]}`, or else the value itself."""
    inner = value.get("data") if isinstance(value, dict) and "text" not in value else None
    return inner if isinstance(inner, list) else [value]


def _table(path: Path) -> Records:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        lines = enumerate(file, 1)
        first, header = next(((n, line) for n, line in lines if line.strip(",;\t \n")), (1, ""))
        if stated := re.fullmatch(r"sep=(.)\n", header):  # as Excel allows
            first, header = next(lines, (2, ""))
        marks = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
        delimiter = stated[1] if stated else max(marks, key=header.count)
        # In a file of one column no cell ends early, whether or not its commas are quoted.
        lone = delimiter not in header
        rows = csv.reader(
            chain([header], file),
            delimiter="\x1f" if lone else delimiter,
            skipinitialspace=not lone,
            strict=True,
        )
        line = first
        try:
            names = [name.strip() for name in next(rows, [])]
            while True:
                line = first + rows.line_num
                if (row := next(rows, None)) is None:
                    return
                if not any(map(str.strip, row)):
                    continue
                if len(row) < len(names) or any(row[len(names) :]):
                    raise GsqflowError(
                        f"{path}, line {line}: {len(row)} cells, where the header on line {first} "
                        f"has {len(names)}. Text with a `{delimiter}` or a line break needs quotes."
                    )
                yield f"{path}, line {line}", dict(zip(names, row, strict=False))
        except csv.Error as error:
            raise GsqflowError(f"{path}, line {line}: a quote is unbalanced ({error}).") from error


def _parquet(path: Path) -> Records:
    # Imported here, since planning a run without such files shouldn't wait for it.
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(PARQUET_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise GsqflowError(f"{path} is not a readable Parquet file: {error}") from error


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
SUFFIXES = (".txt", *_READERS)
