"""Parsing a user's JSON, within the limit on nesting."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from gsqflow import limits
from gsqflow.errors import GsqflowError

TOO_DEEP = f"it is nested more than {limits.NESTING} deep"


class Number(float):
    """A fraction that remembers its digits, since the answer 1.50 is not the answer 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def parse_json(text: str | bytes, with_digits: bool = False) -> Any:
    """Parse one JSON value, or raise a ValueError that gives the reason."""
    try:
        value = json.loads(text, parse_float=Number if with_digits else None)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from error
    level = [value]
    for _ in range(limits.NESTING):
        level = [child for parent in level for child in _children(parent)]
        if not level:
            return value
    raise ValueError(TOO_DEEP)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = parse_json(path.read_bytes())
    except OSError as error:
        raise GsqflowError(f"Can't read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise GsqflowError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise GsqflowError(f"{path} holds no keys.")
    return values
