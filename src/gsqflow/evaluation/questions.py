"""A user's questions, and when an answer counts as right. Free of torch, for planning."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.text.files import SUFFIXES, format_of, read_records

QUESTION_COLUMNS = ("question", "prompt", "input")
ANSWER_COLUMNS = ("answer", "answers", "target", "output")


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


def read_questions(path: Path) -> Iterator[Question]:
    if format_of(path) in (None, ".txt"):
        raise GsqflowError(f"eval.answers: {path} is none of {', '.join(SUFFIXES[1:])}.")
    found = False
    for place, record in read_records(path):
        question, answer = (
            _cell(record, names, place) for names in (QUESTION_COLUMNS, ANSWER_COLUMNS)
        )
        answers = answer if isinstance(answer, list) else [answer]
        if not (isinstance(question, str) and question.strip()):
            raise GsqflowError(f"{place}: the question is empty, or not text.")
        if not answers or not all(
            isinstance(a, str | int | float) and plain(str(a)) for a in answers
        ):
            raise GsqflowError(f"{place}: expected an answer, or a list of them: text or numbers.")
        texts = [str(a).removesuffix(".0") if isinstance(a, float) else str(a) for a in answers]
        if any("\n" in text.strip() for text in texts):
            raise GsqflowError(f"{place}: an answer has several lines, and only one is compared.")
        found = True
        yield Question(question, texts)
    if not found:
        raise GsqflowError(f"eval.answers: {path} holds no questions.")


def _cell(record: Any, names: tuple[str, ...], place: str) -> Any:
    cells = (
        {name.lower(): cell for name, cell in record.items()} if isinstance(record, dict) else {}
    )
    for name in names:
        if name in cells:
            return cells[name]
    raise GsqflowError(f"{place}: there is no field called {' or '.join(names)}.")
