"""The rows of .csv and .tsv files, which are quoted as RFC 4180 says."""

import csv
import re
from collections import Counter
from itertools import chain

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable, open_text
from gsqflow.text.records import Records, numbered_lines, too_long

NO_DELIMITER = "\x1f"  # in a table of one column no cell ends early, whatever commas it holds
SNIFFED_CHARACTERS = 4096  # of the header, since sniffing takes quadratic time
_ABOVE_HEADER = re.compile(r"(sep=.)?[,;\s]*")  # an empty row, or Excel's note of the delimiter


def table_rows(path: Readable, delimiters: str) -> Records:
    """Yield each row by the header's names. `delimiters` are the possible ones, the usual first."""
    csv.field_size_limit(limits.RECORD_CHARACTERS)
    with open_text(path) as file:
        lines = numbered_lines(path, file)
        filled = ((number, text) for number, text in lines if not _ABOVE_HEADER.fullmatch(text))
        header_line, header = next(filled, (1, ""))
        delimiter = _delimiter(header, delimiters)
        is_tsv = (delimiters[0] if delimiter == NO_DELIMITER else delimiter) == "\t"
        reader = csv.reader(
            chain([header], (text for _, text in lines)),
            delimiter=delimiter,
            skipinitialspace=delimiter != NO_DELIMITER,
            strict=True,
        )
        place = f"{path}, line {header_line}"  # of the row that is being read
        try:
            names = _distinct([name.strip() for name in next(reader)])
            place = f"{path}, line {header_line + reader.line_num}"
            for row in reader:
                if sum(map(len, row)) > limits.RECORD_CHARACTERS:
                    raise too_long(place)
                if is_tsv and _may_be_several_rows(row, delimiter):
                    raise GsqflowError(
                        f"{place}: this could be one quoted cell of several lines, or several "
                        "rows with stray quotes. Save the table as .csv or .jsonl."
                    )
                if any(map(str.strip, row)):
                    if len(row) < len(names) or any(row[len(names) :]):
                        raise GsqflowError(
                            f"{place}: {len(row)} cells, where the header on line {header_line} "
                            f"has {len(names)}. {_fixes(delimiter)}"
                        )
                    yield place, dict(zip(names, row, strict=False))
                place = f"{path}, line {header_line + reader.line_num}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from error
            raise GsqflowError(f"{place}: a quote is unbalanced. {_fixes(delimiter)}") from error


def _delimiter(header: str, delimiters: str) -> str:
    opening = header[:SNIFFED_CHARACTERS]
    if not set(opening) & set(delimiters):
        return NO_DELIMITER
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    return sniffer.sniff(opening, delimiters).delimiter


def _fixes(delimiter: str) -> str:
    quoting = (
        "Put a cell that holds a quote, a delimiter or a line break in quotes, and double the "
        'quotes in it, as in """Stop,"" she said.". Or save the table as .jsonl.'
    )
    if delimiter == NO_DELIMITER:
        return quoting
    return f"{quoting} If {delimiter!r} isn't the delimiter, take it out of the header."


def _may_be_several_rows(row: list[str], delimiter: str) -> bool:
    """Whether each of a row's lines is a whole row. A TSV is often written without quoting."""
    long_cells = [cell for cell in row if "\n" in cell]
    if not long_cells or any('"' in cell for cell in long_cells):  # a doubled quote is no stray one
        return False
    lines = delimiter.join(row).split("\n")
    return all(line.strip() and line.count(delimiter) == len(row) - 1 for line in lines)


def _distinct(names: list[str]) -> list[str]:
    """Number the repeats of a name, as pandas does, so that no column hides another."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct
