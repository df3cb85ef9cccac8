"""The user's own first messages, from which the model writes conversations."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text
from gsqflow.text.documents import CHAT_COLUMNS, TEXT_COLUMNS, record_passages, turns_of
from gsqflow.text.files import SUFFIXES, UNTYPED, format_of, read_records
from gsqflow.text.messages import parsed_message
from gsqflow.text.pairs import CHOICE_COLUMNS, cells_of, question_in
from gsqflow.text.records import Records, numbered_lines

ASKING_COLUMNS = ("prompt", "question", "instruction")
COLUMNS = (*ASKING_COLUMNS, *CHAT_COLUMNS, *TEXT_COLUMNS, "input")
# What else a table's only column is called. Any other first row is the first prompt.
OTHER_HEADERS = ("prompts", "questions", "instructions", "query", "queries", "request", "requests")
TITLE_ROWS = 5  # the most that are looked for above a header


def chat_prompts(path: Path) -> list[str]:
    try:
        if len(prompts := read_prompts(path)) < 2:
            raise GsqflowError("give at least two prompts, since the scores need one of their own.")
    except GsqflowError as error:
        raise GsqflowError(f"self_chat.prompts: {error}") from None
    return prompts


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
    if column and not _is_header(column) and format_of(path) in UNTYPED:
        yield from _without_header(records)
        return
    for place, record in records:
        cells = cells_of(record)
        if not column or not isinstance(record, dict):
            yield place, record
        elif column not in cells:
            raise GsqflowError(f'{place}: there is no "{column}" field.')
        else:
            try:
                yield place, _whole_prompt(cells, column)
            except GsqflowError as error:
                raise GsqflowError(f"{place}: {error}") from None


def _whole_prompt(cells: dict[str, Any], column: str) -> str:
    """Return the prompt in `column`, with what the record's other cells add to it."""
    if column in CHAT_COLUMNS or isinstance(cells[column], list):
        cells = cells | {column: _first_message(turns_of(cells[column] or []), cells)}
    if not (prompt := question_in(cells, [column])):
        return ""
    choices: Any = next((cells[name] for name in CHOICE_COLUMNS if cells.get(name)), [])
    return "\n".join([prompt, *map(str, choices if isinstance(choices, list) else [choices])])


def _column(place: str, record: dict[str, Any]) -> str:
    names = list(cells_of(record))
    if column := next((name for name in COLUMNS if name in names), None):
        return column
    if len(names) != 1:
        raise _no_header(place)
    return names[0]


def _is_header(cell: str) -> bool:
    """Whether it is a usual name, or one like `user_prompt` or `Prompt (en)`."""
    words = re.findall("[a-z]+", cell)
    is_like_one = len(words) <= 2 and any(word in ASKING_COLUMNS for word in words)
    return is_like_one or cell in (*COLUMNS, *OTHER_HEADERS)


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
    """Return the user's first message, behind any system prompt, which says what it is for."""
    texts = []
    for message in map(parsed_message, turns):
        texts += [message["content"]] if message["role"] in ("system", "user") else []
        if message["role"] == "user":
            return "\n\n".join(filter(None, texts))
    return ""
