"""Questions with their steps and answers, and the files that hold them. Free of torch."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.questions import plain, read_asked
from gsqflow.text.documents import CHAT_COLUMNS, TEXT_COLUMNS
from gsqflow.text.files import format_of, read_records
from gsqflow.text.pairs import ANSWER_COLUMNS, REPLY_COLUMNS, cells_of, first_column, is_pair


@dataclass(frozen=True)
class Example:
    question: str
    steps: tuple[str, ...]
    answer: str
    other_answers: tuple[str, ...] = ()  # which count as right, but aren't taught

    def record(self) -> dict[str, Any]:
        """Return it as a file holds it."""
        answer = [self.answer, *self.other_answers] if self.other_answers else self.answer
        return {"question": self.question, "steps": self.steps, "answer": answer}

    def reply(self, dropped_steps: int | None) -> str:
        """Return the steps that are left, each on a line, and then the answer."""
        steps = () if dropped_steps is None else self.steps[dropped_steps:]
        return "\n".join([*steps, self.answer])

    def is_answered_by(self, reply: str) -> bool:
        answers = map(_lines, (self.answer, *self.other_answers))
        return any(_lines(reply)[-len(wanted) :] == wanted for wanted in answers)

    def is_followed_by(self, reply: str, dropped_steps: int | None) -> bool:
        """Whether the steps are right too."""
        return _lines(reply) == _lines(self.reply(dropped_steps))


def _lines(text: str) -> list[str]:
    return [plain(line) for line in text.splitlines() if line.strip()]


def holds_examples(path: Path) -> bool:
    """Go by the first record. One that also has a text or a conversation counts as that."""
    if format_of(path) in (None, ".txt"):
        return False
    cells = next((cells_of(record) for _, record in read_records(path)), {})
    if not is_pair(cells) or set(cells) & {TEXT_COLUMNS[0], *CHAT_COLUMNS}:
        return False
    answering = first_column(cells, ANSWER_COLUMNS)
    # A reply may be a list of messages, or a note beside the record's `content`.
    is_other = isinstance(cells[answering], list) or set(cells) & {*TEXT_COLUMNS}
    return not (answering in REPLY_COLUMNS and is_other)


def read_examples(path: Path, warn: bool = False) -> Iterator[Example]:
    """With `warn`, the columns that play no part are named."""
    return read_asked(path, _example, warn, further="steps")


def _example(question: str, answers: list[str], steps: Any) -> Example:
    first, *others = map(_storable, answers)
    return Example(question, _steps(steps), first, tuple(others))


def _steps(value: Any) -> tuple[str, ...]:
    """A table's cell holds a step on each line."""
    steps = value.splitlines() if isinstance(value, str) else [] if value is None else value
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise GsqflowError("`steps` must be a list of texts, or a text with a step on each line.")
    return tuple(_storable(step) for step in steps if step.strip())


def _storable(text: str) -> str:
    return text.strip().encode(errors="replace").decode()  # tokenizers refuse half a surrogate pair


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for example in examples:
            print(json.dumps(example.record(), ensure_ascii=False), file=file)
