"""The user's own first messages, from which the model writes conversations."""

import re
from pathlib import Path
from typing import Any

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text
from gsqflow.log import logger
from gsqflow.text.chat import parsed_message
from gsqflow.text.documents import CHAT_COLUMNS, TEXT_COLUMNS, record_passages
from gsqflow.text.files import SUFFIXES, format_of, read_records
from gsqflow.text.records import numbered_lines

COLUMNS = ("prompt", "question", "instruction", *CHAT_COLUMNS, *TEXT_COLUMNS)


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
        records = read_records(path)
        passages = record_passages(records, _column(path), _first_message, limits.RECORD_CHARACTERS)
        texts = [passage.text for passage in passages]
    if not (prompts := list(dict.fromkeys(filter(None, map(str.strip, texts))))):
        raise GsqflowError(f"{path} holds no prompt.")
    return prompts


def _column(path: Path) -> str | None:
    place, first = next(read_records(path), (None, None))
    if not isinstance(first, dict):
        return None
    known = (name for usual in COLUMNS for name in first if name.lower() == usual)
    if column := next(known, None):
        return column
    names = list(first)
    # Anything but plain words is more likely a title, or the first prompt, than a header.
    if len(names) != 1 or not re.fullmatch(r"\w[\w .-]*", names[0]):
        raise GsqflowError(
            f"{place}: there is no column called one of {', '.join(COLUMNS)}. "
            "A table's first row must be its header."
        )
    logger.warning('%s: "%s" is taken for the name of the prompts\' column.', path, names[0])
    return names[0]


def _first_message(turns: list[Any], _record: dict[str, Any]) -> str:
    messages = map(parsed_message, turns)
    return next((message["content"] for message in messages if message["role"] == "user"), "")
