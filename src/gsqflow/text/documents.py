"""From records to documents: finding the column, which holds plain text or a conversation."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import StringIO
from typing import Any, TextIO

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable, open_text
from gsqflow.json_values import parse_json
from gsqflow.log import logger
from gsqflow.text.files import format_of, read_records
from gsqflow.text.messages import NO_TEMPLATE, parsed_message
from gsqflow.text.pairs import as_turns, is_pair
from gsqflow.text.records import Records, too_long

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
TEXT_COLUMNS = ("text", "content", "document", "body")
_JSON_TURNS = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)

PAIR = "question and answer"  # the column that is made of a record's two

# Given a conversation's turns and the record around them, returns its text. A model without a
# chat template has none.
Render = Callable[[list[Any], dict[str, Any]], str] | None


@dataclass(frozen=True)
class Passage:
    """A document, or a part of a long one: a tokenizer needs 100 times the memory of its input.

    A conversation is always whole, since its first answer may lie anywhere.
    """

    text: str
    document: int  # a digest, which is the same wherever it is found
    opens: bool = True
    is_chat: bool = False


def holds_conversations(path: Readable, field: str | None) -> bool:
    """Whether the file's first text is a conversation."""
    if format_of(path) == ".txt":
        return False
    records = _with_column(read_records(path), field)
    return next((is_chat for _, record, column, is_chat in records if record[column]), False)


def file_passages(
    path: Readable, field: str | None, render: Render, size: int
) -> Iterator[Passage]:
    """Yield a file's text in order, in passages of about `size` characters at most."""
    if format_of(path) == ".txt":
        with open_text(path) as file:
            yield from _cut(_parts(file, size))
    else:
        yield from record_passages(read_records(path), field, render, size)


def record_passages(
    records: Records, field: str | None, render: Render, size: int
) -> Iterator[Passage]:
    for text, is_chat in _texts(records, field, render):
        yield from _cut([text] if is_chat else _parts(StringIO(text), size), is_chat)


def joined_passages(
    records: Records, field: str | None, render: Render, size: int
) -> Iterator[Passage]:
    """Read rows as the lines of one text, joined as published WikiText figures join them."""

    def parts() -> Iterator[str]:
        text = ""
        for number, (line, _) in enumerate(_texts(records, field, render)):
            text += f"\n\n{line}" if number else line
            if len(text) >= size:
                yield text
                text = ""
        yield text

    return _cut(parts())


def _parts(file: TextIO, size: int) -> Iterator[str]:
    while text := file.read(size) + file.readline(size):
        yield text


def _cut(parts: Iterable[str], is_chat: bool = False) -> Iterator[Passage]:
    document = None
    for text in filter(None, parts):
        # Scraped text holds halves of surrogate pairs, which tokenizers refuse.
        text = text.encode(errors="replace").decode()
        opens = document is None
        if document is None:
            # Not of a text's whole part, whose size differs between calibration and evaluation.
            known_by = text if is_chat else text[:8192]
            digest = hashlib.blake2b(known_by.encode(), digest_size=8).digest()
            document = int.from_bytes(digest, signed=True)
        yield Passage(text, document, opens, is_chat)


def _texts(records: Records, field: str | None, render: Render) -> Iterator[tuple[str, bool]]:
    for number, (place, record, column, is_chat) in enumerate(_with_column(records, field)):
        usual = column.lower() in (*TEXT_COLUMNS, *CHAT_COLUMNS, PAIR)
        if not (number or field or usual):
            logger.warning(
                '%s: "%s" is taken for the text. `text_field` names another.', place, column
            )
        value = record[column]
        try:
            if not is_chat or not value:
                text = value
            elif render:
                text = render(turns_of(value), record)
            elif column == PAIR:
                text, is_chat = "\n\n".join(parsed_message(t)["content"] for t in value), False
            else:
                raise GsqflowError(NO_TEMPLATE)
        except GsqflowError as error:
            raise GsqflowError(f"{place}: {error}") from error
        if text and len(text) > limits.RECORD_CHARACTERS:
            raise too_long(place)
        yield text or "", is_chat


def _with_column(
    records: Records, field: str | None
) -> Iterator[tuple[str, dict[str, Any], str, bool]]:
    """Yield each place, record, column of text and whether its first filled cell is a chat."""
    name, is_chat = field, None
    for place, parsed in records:
        bare = parsed is None or isinstance(parsed, str) or _is_list_of_objects(parsed)
        record = {field or "text": parsed} if bare else parsed
        if not isinstance(record, dict):
            raise GsqflowError(
                f'{place}: expected an object such as {{"{field or "text"}": "..."}}.'
            )
        name = name or _find_column(record, place)
        if name == PAIR:
            try:
                record = record | {PAIR: as_turns(record)}
            except GsqflowError as error:
                raise GsqflowError(f"{place}: {error}") from None
        if name not in record:
            raise GsqflowError(
                f'{place}: there is no "{name}" field, only {", ".join(record) or "none"}. '
                "Name the one that holds the text with `text_field`."
            )
        value = record[name]
        if value is None or value in ("", []):
            yield place, record, name, bool(is_chat)
            continue
        is_chat = _is_chat(value, name) if is_chat is None else is_chat
        if not isinstance(value, str | list if is_chat else str):
            shown = json.dumps(value, default=str)[:40]
            expected = "a conversation" if is_chat else "text"
            raise GsqflowError(f'{place}: "{name}" is {shown}, not {expected}.')
        yield place, record, name, is_chat


def _find_column(record: dict[str, Any], place: str) -> str:
    names = {name.lower(): name for name in reversed(record)}
    for usual in (TEXT_COLUMNS[0], *CHAT_COLUMNS, *TEXT_COLUMNS[1:]):
        if usual in names:
            return usual if usual in record else names[usual]
    if is_pair(record):
        return PAIR
    fitting = [
        n for n, cell in record.items() if isinstance(cell, str) or _is_list_of_objects(cell)
    ]
    # Anything but a word is more likely a title, or the first row of a file without a header.
    if len(fitting) == 1 and re.fullmatch(r"\w[\w.-]*", fitting[0]):
        return fitting[0]
    shown = ", ".join(f'"{name[:40]}"' for name in record) or "none"
    raise GsqflowError(
        f"{place}: can't tell which column holds the text, among {shown}. Name it with "
        "`text_field`. A table's first row must be its header."
    )


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _is_chat(value: Any, column: str) -> bool:
    if not isinstance(value, str):
        return _is_list_of_objects(value)
    # A table can hold a conversation only as JSON in a cell.
    is_named_so = column.lower() in CHAT_COLUMNS and value.lstrip().startswith("[")
    return is_named_so or bool(_JSON_TURNS.match(value))


def turns_of(value: str | list[Any]) -> list[Any]:
    try:
        turns = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise GsqflowError(f"the conversation is not valid JSON ({error}).") from error
    if not isinstance(turns, list):
        raise GsqflowError("a conversation must be a list of messages.")
    return turns
