"""A user's questions, and when an answer counts as right. Free of torch, for planning."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TypeVar

from gsqflow.errors import GsqflowError
from gsqflow.json_values import Number, parse_json
from gsqflow.log import logger
from gsqflow.text.files import SUFFIXES, UNTYPED, format_of, read_records
from gsqflow.text.pairs import (
    ANSWER_COLUMNS,
    CHOICE_COLUMNS,
    cells_of,
    first_column,
    question_columns,
    question_in,
)

T = TypeVar("T")

PLAIN_PROMPT = "Question: {}\nAnswer:"  # for a model without a chat template


@dataclass(frozen=True)
class Question:
    text: str
    answers: list[str]  # any of which is right

    def is_answered_by(self, reply: str) -> bool:
        return plain(first_line(reply)) in map(plain, self.answers)


def first_line(reply: str) -> str:
    return reply.strip().partition("\n")[0].strip()


def plain(answer: str) -> str:
    """Drop case, spacing, and quotes or a full stop around it. Signs and decimal points stay."""
    words = unicodedata.normalize("NFKC", answer).casefold().split()
    return " ".join(words).rstrip(".!\u3002").strip("\"'`*\u2018\u2019\u201c\u201d ").rstrip(".")


def read_questions(path: Path, warn: bool = False) -> Iterator[Question]:
    """Yield a file's questions. With `warn`, name the columns that play no part."""
    if format_of(path) in (None, ".txt"):
        raise GsqflowError(f"eval.answers: {path} is none of {', '.join(SUFFIXES[1:])}.")
    has_any = False
    for question in read_asked(path, _question, warn):
        has_any = True
        yield question
    if not has_any:
        raise GsqflowError(f"eval.answers: {path} holds no questions.")


def _question(text: str, answers: list[str], _: Any) -> Question:
    if any("\n" in answer.strip() for answer in answers):
        raise GsqflowError("an answer has several lines, and only one is compared.")
    return Question(text, answers)


def read_asked(
    path: Path, make: Callable[[str, list[str], Any], T], warn: bool, further: str | None = None
) -> Iterator[T]:
    """Give `make` each record's question, its answers, and its cell of the `further` column."""
    for place, record in read_records(path):
        cells = cells_of(record)
        try:
            asking, answering = question_columns(cells), first_column(cells, ANSWER_COLUMNS)
            answer, other = cells[answering], cells.get(further) if further else None
            if format_of(path) in UNTYPED:
                answer = _list_in_cell(answer, is_plural=answering == "answers")
                other = other and _list_in_cell(other, is_plural=False)
            if not (question := question_in(cells)):
                raise GsqflowError("the question is empty.")
            choosing = next((name for name in CHOICE_COLUMNS if cells.get(name)), None)
            if choosing:
                question += "\n\n" + _choices(cells[choosing], answer)
            made = make(question, _answers(answer), other)
        except GsqflowError as error:
            raise GsqflowError(f"{place}: {error}") from None
        if warn and (
            unused := [n for n in cells if n not in (*asking, answering, choosing, further)]
        ):
            logger.warning("%s: these columns are left out: %s.", path, ", ".join(unused))
        warn = False
        yield made


def _choices(choices: Any, answer: Any) -> str:
    """Write a question's choices on a line each, with the labels that its answer goes by."""
    if isinstance(choices, str):
        with suppress(GsqflowError):  # or else they are as the user wrote them
            choices = _list_in_cell(choices, is_plural=True)
    if isinstance(choices, dict) and {"label", "text"} <= set(choices):  # as in ARC
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if isinstance(choices, list):
        first = _answers(answer)[0]
        is_number = isinstance(answer, int) and answer in range(len(choices))
        if not is_number and plain(first) in [plain(str(choice)) for choice in choices]:
            return "\n".join(map(str, choices))
        # Data sets that answer with a number count from 0, as MMLU and HellaSwag do.
        labels = range(len(choices)) if first.isdecimal() else ascii_uppercase
        choices = dict(zip(labels, choices, strict=False))
    if isinstance(choices, dict):
        return "\n".join(f"{label}. {text}" for label, text in choices.items())
    return str(choices)


def _list_in_cell(cell: str, is_plural: bool) -> Any:
    """Parse a cell that holds a list. One of numbers counts only in a column called `answers`."""
    if not re.fullmatch(r"\s*\[.*\]\s*" if is_plural else r"""\s*\[\s*["'].*\]\s*""", cell, re.S):
        return cell
    try:
        return parse_json(cell, with_digits=True)
    except ValueError as error:
        raise GsqflowError(f'a list in a cell must be JSON, as in ["a", "b"] ({error}).') from error


def _answers(value: Any) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    kinds = str | int | float | Decimal
    if not listed or not all(isinstance(answer, kinds) and plain(str(answer)) for answer in listed):
        raise GsqflowError("expected an answer, or a list of them: text or numbers.")
    texts = [answer.text if isinstance(answer, Number) else str(answer) for answer in listed]
    # A column of numbers may have made 4.0 of 4.
    texts += [
        str(int(answer)) for answer in listed if isinstance(answer, float) and answer.is_integer()
    ]
    return texts
