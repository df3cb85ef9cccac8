"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence


class Code(str):
    """A cell to copy from, which holds neither a backtick nor a bar."""


def table(rows: Sequence[Sequence[str]]) -> str:
    heading, *lines = ("| " + " | ".join(map(_cell, row)) + " |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def _cell(value: str) -> str:
    return f"`{value}`" if isinstance(value, Code) else escaped(value)


def fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"


def escaped(value: str) -> str:
    """Keep text from being read as Markdown or HTML. An underscore within a word is safe."""
    special = r"([\\`*\[\]<>|#&~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9]))"
    return re.sub(special, r"\\\1", " ".join(value.split()))
