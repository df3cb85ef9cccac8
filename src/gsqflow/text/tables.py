"""The rows of .csv and .tsv files, which are quoted as RFC 4180 says."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable, open_text
from gsqflow.text.records import Records, numbered_lines, too_long

NO_DELIMITER = "\x1f"  # in a table of one column no cell ends early, whatever commas it holds
HOW_TO_QUOTE = (
    "Put a cell that holds a quote, a delimiter or a line break in quotes, and double the quotes "
    'in it, as in """Stop,"" she said.". Or save the table as .jsonl.'
)
_ABOVE_HEADER = re.compile(r"(sep=.)?[,;\s]*")  # an empty row, or Excel's note of the delimiter


def table_rows(path: Readable, delimiters: str) -> Records:
    """Yield each row by the header's names. `delimiters` are the possible ones, likeliest first."""
    rows = _cells(path, delimiters)
    header_line, header = next(rows, (1, []))
    names = _distinct([name.strip() for name in header])
    for line, row in rows:
        place = f"{path}, line {line}"
        if not any(map(str.strip, row)):
            continue
        if len(row) < len(names) or any(row[len(names) :]):
            raise GsqflowError(
                f"{place}: {len(row)} cells, where the header on line {header_line} has "
                f"{len(names)}. A table's first row must be its header. {HOW_TO_QUOTE}"
            )
        yield place, dict(zip(names, row, strict=False))


def _cells(path: Readable, delimiters: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and then each row, with the line on which it starts."""
    csv.field_size_limit(limits.RECORD_CHARACTERS)
    with open_text(path) as file:
        lines = numbered_lines(path, file)
        filled = ((number, text) for number, text in lines if not _ABOVE_HEADER.fullmatch(text))
        header_line, header = next(filled, (1, ""))
        line = header_line
        try:
            delimiter = _delimiter(header, delimiters)
            reader = csv.reader(
                chain([header], (text for _, text in lines)),
                delimiter=delimiter,
                skipinitialspace=delimiter != NO_DELIMITER,
                strict=True,
            )
            for row in reader:
                if sum(map(len, row)) > limits.RECORD_CHARACTERS:
                    raise too_long(f"{path}, line {line}")
                if "\t" in (delimiter, delimiters[0]) and _may_be_several_rows(row):
                    raise GsqflowError(
                        f"{path}, line {line}: this could be one quoted cell of several lines, or "
                        "several rows with stray quotes. Save the table as .csv or .jsonl."
                    )
                yield line, row
                line = header_line + reader.line_num
        except csv.Error as error:
            place = f"{path}, line {line}"
            if "field limit" in str(error):
                raise too_long(place) from error
            raise GsqflowError(f"{place}: a quote is unbalanced. {HOW_TO_QUOTE}") from error


def _delimiter(header: str, delimiters: str) -> str:
    if not set(header) & set(delimiters):
        return NO_DELIMITER
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    return sniffer.sniff(header, delimiters).delimiter


def _may_be_several_rows(row: list[str]) -> bool:
    """Whether each of a row's lines is a whole row. Tabs are often written without quoting."""
    long_cells = [cell for cell in row if "\n" in cell]
    if not long_cells or any('"' in cell for cell in long_cells):  # a doubled quote is no stray one
        return False
    lines = "\t".join(row).split("\n")
    return all(line.strip() and line.count("\t") == len(row) - 1 for line in lines)


def _distinct(names: list[str]) -> list[str]:
    """Number the repeats of a name, as pandas does, so that no column hides another."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct
