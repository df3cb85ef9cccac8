"""The rows of .csv and .tsv files."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable, open_text
from gsqflow.text.records import Records, numbered_lines, too_long

logger = logging.getLogger(__name__)

Line = tuple[int, str]
NO_DELIMITER = "\x1f"  # in a file of one column no cell ends early, whatever commas it holds


def csv_rows(path: Readable) -> Records:
    return _rows(path, ",;\t|")


def tsv_rows(path: Readable) -> Records:
    return _rows(path, "\t,;|")


def _rows(path: Readable, delimiters: str) -> Records:
    csv.field_size_limit(2**31 - 1)  # `_Lines` has the limit
    with open_text(path) as file:
        numbered = numbered_lines(path, file)
        first, header = next(((n, t) for n, t in numbered if t.strip(",;\t \n")), (1, ""))
        if stated := re.fullmatch(r"sep=(.)\n", header):  # as Excel allows
            first, header = next(numbered, (2, ""))
        delimiter = stated[1] if stated else max(delimiters, key=header.count)
        lines = _Lines(path, numbered)
        lines.returned.append((first, header))
        table = _Table(path, lines, delimiter, is_one_column=delimiter not in header)
        names = _distinct([name.strip() for name in table.next_row(None) or ()])
        while (row := table.next_row(len(names))) is not None:
            place = f"{path}, line {lines.taken[0][0]}"
            if _is_empty(row):
                continue
            if not _fits(row, len(names)):
                raise GsqflowError(
                    f"{place}: {len(row)} cells, where the header on line {first} has "
                    f"{len(names)}. Text with a `{delimiter}` or a line break needs quotes."
                )
            yield place, dict(zip(names, row, strict=False))


def _distinct(names: list[str]) -> list[str]:
    """Number the repeats of a name, as pandas does, so that no column hides another."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct


def _is_empty(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def _fits(row: list[str], width: int) -> bool:
    return len(row) >= width and not any(row[width:])


class _Lines:
    """A file's lines, of which those of the last row can be read again."""

    def __init__(self, path: Readable, lines: Iterator[Line]) -> None:
        self._path, self._lines, self._characters = path, lines, 0
        self.taken: list[Line] = []
        self.returned: deque[Line] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self.returned.popleft() if self.returned else next(self._lines))
        self._characters += len(self.taken[-1][1])
        if self._characters > limits.RECORD_CHARACTERS:
            raise too_long(f"{self._path}, line {self.taken[0][0]}")
        return self.taken[-1][1]

    def begin_row(self) -> None:
        self.taken, self._characters = [], 0

    def keep_first(self) -> None:
        self.returned.extendleft(reversed(self.taken[1:]))


class _Table:
    """Quotes follow RFC 4180. With tabs or in one column, people also write them as mere text."""

    def __init__(self, path: Readable, lines: _Lines, delimiter: str, is_one_column: bool) -> None:
        self._path, self._lines, self._warned_of = path, lines, set[bool]()
        self._has_tabs = delimiter == "\t"
        self._may_be_plain = self._has_tabs or is_one_column
        self._delimiter = NO_DELIMITER if is_one_column else delimiter
        self._reader = csv.reader(
            lines, delimiter=self._delimiter, skipinitialspace=not is_one_column, strict=True
        )

    def next_row(self, width: int | None) -> list[str] | None:
        """`width` is the header's, once that has been read."""
        self._lines.begin_row()
        try:
            row = next(self._reader, None)
        except csv.Error as error:
            if width and self._is_plain(self._lines.taken[0][1], width):
                return self._first_line()
            place = f"{self._path}, line {self._lines.taken[0][0]}"
            raise GsqflowError(f"{place}: a quote is unbalanced ({error}).") from error
        if not row or not width:
            return row
        if self._may_have_merged_rows(width):
            are_rows = self._numbers_line_up()
            self._warn(are_rows)
            return self._first_line() if are_rows else row
        if not _fits(row, width) and self._is_plain(self._lines.taken[0][1], width):
            return self._first_line()
        return row

    def _cells(self, line: str) -> list[str]:
        return line.removesuffix("\n").split(self._delimiter)

    def _is_plain(self, line: str, width: int) -> bool:
        return self._may_be_plain and len(self._cells(line)) == width

    def _may_have_merged_rows(self, width: int) -> bool:
        """Whether two stray quotes enclose lines that are whole rows, with none doubled between."""
        lines = [line for _, line in self._lines.taken]
        if not self._has_tabs or len(lines) == 1:
            return False
        return all(self._is_plain(t, width) and t.strip() and '""' not in t for t in lines)

    def _numbers_line_up(self) -> bool:
        """Rows have their numbers, such as an id, in the same columns. Lines of prose don't."""
        first, *others = (self._cells(line) for _, line in self._lines.taken)
        columns = [column for column, cell in enumerate(first) if cell.isdecimal()]
        return all(re.search(r"\d", cells[column]) for cells in others for column in columns)

    def _first_line(self) -> list[str]:
        self._lines.keep_first()
        return self._cells(self._lines.taken[0][1])

    def _warn(self, are_rows: bool) -> None:
        if are_rows in self._warned_of:
            return
        self._warned_of.add(are_rows)
        logger.warning(
            "%s: lines %d to %d could be rows with stray quotes, or one quoted cell, and are read "
            "as %s. A .csv or .jsonl file leaves no such doubt.",
            *(self._path, self._lines.taken[0][0], self._lines.taken[-1][0]),
            "rows" if are_rows else "one cell",
        )
