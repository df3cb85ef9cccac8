"""The user's own first messages, from which the model writes conversations."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text
from gsqflow.text.documents import CHAT_COLUMNS, TEXT_COLUMNS, record_passages
from gsqflow.text.files import SUFFIXES, UNTYPED, format_of, read_records
from gsqflow.text.messages import parsed_message
from gsqflow.text.pairs import cells_of, question_in
from gsqflow.text.records import Records, numbered_lines

ASKING_COLUMNS = ("prompt", "question", "instruction")
COLUMNS = (*ASKING_COLUMNS, *CHAT_COLUMNS, *TEXT_COLUMNS, "input")
# What else a table's only column is called. Any other first row is the first prompt.
OTHER_HEADERS = ("prompts", "questions", "instructions", "query", "queries", "request", "requests")
TITLE_ROWS = 5  # the most that are looked for above a header


def read_prompts(path: Path) -> list[str]:
    """Return the distinct prompts: the lines of a .txt file, or the records of any other."""
    if not path.is_file():
        raise GsqflowError(f"there is no file {path.absolute()}.")
    if (kind := format_of(path)) is None:
        raise GsqflowError(f"{path} is none of {', '.join(SUFFIXES)}, gzipped or not.")
    if kind == ".txt":
        with open_text(path) as file:
            texts = [line for _, line in numbered_lines(path, file)]
    else:
        records = _prompt_cells(path)
        passages = record_passages(records, None, _first_message, limits.RECORD_CHARACTERS)
        texts = [passage.text for passage in passages]
    if not (prompts := list(dict.fromkeys(filter(None, map(str.strip, texts))))):
        raise GsqflowError(f"{path} holds no prompt.")
    return prompts


def _prompt_cells(path: Path) -> Records:
    """Yield each record with only its prompt, which is a text or a conversation."""
    records = read_records(path)
    place, first = next(records, ("", None))
    column = _column(place, first) if isinstance(first, dict) else None
    records = chain([(place, first)], records)
    if column and column not in (*COLUMNS, *OTHER_HEADERS) and format_of(path) in UNTYPED:
        yield from _without_header(records)
        return
    for place, record in records:
        cells = cells_of(record)
        if not column or not isinstance(record, dict):
            yield place, record
        elif column not in cells:
            raise GsqflowError(f'{place}: there is no "{column}" field.')
        elif column in ASKING_COLUMNS and not isinstance(cells[column], list):
            try:
                yield place, question_in(cells, [column])
            except GsqflowError as error:
                raise GsqflowError(f"{place}: {error}") from None
        else:
            yield place, {"messages" if column in CHAT_COLUMNS else "text": cells[column]}


def _column(place: str, record: dict[str, Any]) -> str:
    names = list(cells_of(record))
    if column := next((name for name in COLUMNS if name in names), None):
        return column
    if len(names) != 1:
        raise _no_header(place)
    return names[0]


def _without_header(records: Records) -> Iterator[tuple[str, str]]:
    """Yield the prompts of a table of one column, whose first row was taken for its name."""
    for number, (place, record) in enumerate(records):
        ((first, prompt),) = record.items()
        cells = {cell.strip(' "') for cell in re.split(r"[,;\t|]", prompt.lower())}
        is_header = number < TITLE_ROWS and cells & {*COLUMNS, *OTHER_HEADERS}
        if is_header or first.startswith(("#", "```")):  # the first row is a title or a comment
            raise _no_header(place)
        yield from ((place, first), (place, prompt))


def _no_header(place: str) -> GsqflowError:
    return GsqflowError(
        f"{place}: there is no column called one of {', '.join(COLUMNS)}. "
        "A table's first row must be its header."
    )


def _first_message(turns: list[Any], _record: dict[str, Any]) -> str:
    messages = map(parsed_message, turns)
    return next((message["content"] for message in messages if message["role"] == "user"), "")
