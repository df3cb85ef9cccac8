"""Reading documents from local text files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.files import open_text

# A .txt file is one document. It is cut at a line end after this many characters, since
# a tokenizer needs about a hundred times the memory of its input.
PIECE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Piece:
    text: str
    opens_document: bool


def read_pieces(path: Path, field: str) -> Iterator[Piece]:
    """Yield a file's text in order. `field` holds the text in each line of a .jsonl file."""
    with open_text(path) as file:
        if path.suffix.lower() == ".txt":
            first = True
            while text := file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS):
                yield Piece(text, first)
                first = False
        else:
            for number, line in enumerate(file, 1):
                if line.strip() and (text := _text_of(line, field, f"{path}, line {number}")):
                    yield Piece(text, True)


def _text_of(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise GsqflowError(
            f"{place}: not valid JSON ({error.msg}). Each line must hold one whole object."
        ) from error
    if not isinstance(record, dict):
        raise GsqflowError(f'{place}: expected an object such as {{"{field}": "..."}}.')
    if field not in record:
        raise GsqflowError(
            f'{place}: there is no "{field}" field, only {", ".join(record) or "none"}. '
            "Name the one that holds the text with `text_field`."
        )
    if not isinstance(record[field], str):
        raise GsqflowError(f'{place}: "{field}" is {json.dumps(record[field])[:40]}, not text.')
    # Scraped text holds halves of surrogate pairs, which tokenizers refuse.
    return record[field].encode(errors="replace").decode()
