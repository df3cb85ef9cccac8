"""Records whose columns hold a question and its answer, as Alpaca's do."""

import json
from collections.abc import Sequence
from typing import Any

from gsqflow.errors import GsqflowError

# A question is those of these that it has, then the first of QUESTION_COLUMNS, then any `input`.
LEADING_COLUMNS = ("system", "system_prompt", "instruction", "context", "passage")
QUESTION_COLUMNS = ("question", "prompt", "input", "instruction")
REPLY_COLUMNS = ("response", "completion")
ANSWER_COLUMNS = ("answer", "answers", "target", "output", *REPLY_COLUMNS)
CHOICE_COLUMNS = ("choices", "options")


def cells_of(record: Any) -> dict[str, Any]:
    return {name.lower(): cell for name, cell in record.items()} if isinstance(record, dict) else {}


def is_pair(record: Any) -> bool:
    names = set(cells_of(record))
    return bool(names & {*QUESTION_COLUMNS} and names & {*ANSWER_COLUMNS})


def first_column(cells: dict[str, Any], names: Sequence[str]) -> str:
    for name in names:
        if name in cells:
            return name
    raise GsqflowError(f"there is no field called {' or '.join(names)}.")


def question_columns(cells: dict[str, Any], names: Sequence[str] = QUESTION_COLUMNS) -> list[str]:
    main = first_column(cells, names)
    leading = [name for name in LEADING_COLUMNS if name in cells and name != main]
    has_input = isinstance(cells.get("input"), str) and cells["input"] != cells[main]
    return [*leading, main, *(["input"] if has_input else [])]


def question_in(cells: dict[str, Any], names: Sequence[str] = QUESTION_COLUMNS) -> str:
    """Return the whole question, which is empty if all its cells are."""
    if not isinstance(cells[first_column(cells, names)], str | None):
        raise GsqflowError("the question is not text.")
    given = (cells[name] for name in question_columns(cells, names) if cells[name])
    # A context may be a list or a table.
    texts = (
        c if isinstance(c, str) else json.dumps(c, ensure_ascii=False, default=str) for c in given
    )
    return "\n\n".join(text for text in texts if text.strip())


def as_turns(record: Any) -> list[Any]:
    """Return a pair as a conversation, or no turns if a side is empty. A side may be messages."""
    cells = cells_of(record)
    cells.pop("system", None)  # which becomes a message of its own
    asked, answer = (cells[first_column(cells, n)] for n in (QUESTION_COLUMNS, ANSWER_COLUMNS))
    if not isinstance(asked, list):
        question = question_in(cells)
        asked = [{"role": "user", "content": question}] if question else []
    if isinstance(answer, list) and answer and not isinstance(answer[0], dict):
        answer = answer[0]  # of several that are right
    if isinstance(answer, dict):
        raise GsqflowError("the answer is not text.")
    if not isinstance(answer, list):
        text = "" if answer is None else str(answer)
        answer = [{"role": "assistant", "content": text}] if text.strip() else []
    return [*asked, *answer] if asked and answer else []
