"""The types of the config's values, which take them as people write them."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from gsqflow.config.patterns import normalized

_GroupSizes = Literal[32, 64, 128]
GROUP_SIZES: tuple[int, ...] = get_args(_GroupSizes)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _digits(value: Any) -> Any:
    """Values from `--config` arrive as text, which pydantic won't match to an integer choice."""
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _expanded(path: str) -> str:
    expanded = os.path.expandvars(os.path.expanduser(path))  # noqa: PTH111 (keeps "./")
    if "$" in expanded:
        raise ValueError("names an environment variable that isn't set")
    return expanded


def as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def as_entries(name: str, amount: str) -> Callable[[Any], Any]:
    """Return a reader of entries, which may be shortened to `NAME` or to `NAME: AMOUNT`."""

    def spelled_out(entry: Any) -> list[Any]:
        if isinstance(entry, str):
            return [{name: entry}]
        if isinstance(entry, Mapping) and name not in entry and amount not in entry:
            return [{name: key, amount: value} for key, value in entry.items()]
        return [entry]

    def read(value: Any) -> Any:
        entries = [value] if isinstance(value, Mapping) else as_list(value)
        if not isinstance(entries, list):
            return value
        return [each for entry in entries for each in spelled_out(entry)]

    return read


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Location = Annotated[str, Field(min_length=1), AfterValidator(_expanded)]
Bits = Annotated[Literal[2, 3, 4], BeforeValidator(_digits)]
GroupSize = Annotated[_GroupSizes, BeforeValidator(_digits)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(normalized)]
