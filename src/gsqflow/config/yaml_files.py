"""Reading a user's YAML, with errors that name the line."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text

TOO_MUCH = (
    f"it is nested more than {limits.NESTING} deep, or holds more than {limits.YAML_VALUES:,} "
    "values once its aliases are spelled out"
)
_FIXES = {  # by what the parser's message holds
    "alias": "Put quotes around a value that starts with `*`.",
    r"'\t'": "Indent with spaces, and not with tabs.",
}


def is_within_limits(value: Any) -> bool:
    """Check parsed values or YAML's nodes, level by level, since aliases may form a loop."""
    level, count = [value], 0
    for _ in range(limits.NESTING):
        parents, level = level, []
        for parent in parents:
            level += _children(parent)
            if count + len(level) > limits.YAML_VALUES:
                return False
        if not level:
            return True
        count += len(level)
    return False


def _children(value: Any) -> list[Any]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    inner = value.value if isinstance(value, yaml.Node) else value
    if isinstance(inner, Mapping):
        return list(inner.values())
    return list(inner) if isinstance(inner, list | tuple) else []


class _WithinLimits(yaml.composer.Composer):
    """Refuses a document before its aliases are spelled out, which could take for ever."""

    def compose_document(self) -> yaml.Node | None:
        with suppress(RecursionError):
            if is_within_limits(node := super().compose_document()):
                return node
        raise ValueError(TOO_MUCH)


class _AnyTagsLoader(_WithinLimits, yaml.BaseLoader):
    """Passes over tags, and leaves every value as text."""


class _Loader(_WithinLimits, yaml.SafeLoader):
    """YAML without its surprises: a repeated key winning, or 007, 1.10 and `no` losing their text.

    Such values stay text, which the config's own types then read as what the key takes.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key_node, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key_node, yaml.ScalarNode) and key_node.value != "<<":
                key = re.sub(r"^0+(?=\d+$)", "", key_node.value)  # layer 007 is layer 7
                if key in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key}` is given twice", problem_mark=key_node.start_mark
                    )
                seen.add(key)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return self.construct_scalar(node)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        return number_or_text(self.construct_scalar(node))


for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)
for _tag in ("bool", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def number_or_text(text: str) -> int | float | str:
    """Return a number only if it would be written as this very text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(kind(text)) == text:
                return kind(text)
    return text


def read_yaml(path: Path, any_tags: bool = False) -> Mapping[str, Any]:
    """Return a file's keys and values. `any_tags` is for another program's file, as lm-eval's."""
    try:
        with open_text(path) as file:
            text = file.read(limits.YAML_CHARACTERS + 1)
        if len(text) > limits.YAML_CHARACTERS:
            raise ValueError(f"it has more than {limits.YAML_CHARACTERS:,} characters")
        # Text pasted from a web page. YAML would blame another line, or take it for part of a key.
        pasted = re.search(r"^[^#\n]*: *\u00a0|^ *\u00a0", text, re.MULTILINE)
        if pasted and not any_tags:
            line = text.count("\n", 0, pasted.end()) + 1
            raise GsqflowError(f"{path}, line {line}: retype the no-break space as a plain one.")
        values = yaml.load(text, _AnyTagsLoader if any_tags else _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        said = f"{error.context} {error.problem}"
        hint = "".join(f" {fix}" for symptom, fix in _FIXES.items() if symptom in said)
        raise GsqflowError(f"{path}, line {line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise GsqflowError(f"{path} can't be read as YAML: {error}.") from None
    if not isinstance(values, dict):
        raise GsqflowError(f"{path} must hold keys and values, such as `model: NAME`.")
    return values


def front_matter(card: Path) -> Mapping[str, Any]:
    """Return what the YAML at the top of a model's or a data set's card says, if anything."""
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    front = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    try:
        values = yaml.load(front[1], _Loader) if front else None
    except (yaml.YAMLError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}
