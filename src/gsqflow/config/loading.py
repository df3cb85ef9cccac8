"""From YAML files and command-line values to a validated config, or a clear message."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gsqflow.config.schema import Config, Include, Override, Section, Source
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text

# The keys whose values are numbered entries, and what an entry holds.
ENTRIES: dict[str, type[Section]] = {"layers": Override, "include": Include, "source": Source}
LISTS = ("layers", "include", "exclude", "mixture")  # as pydantic names them


class _Loader(yaml.SafeLoader):
    """YAML without two silent surprises: a repeated key winning, and `010` meaning 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode) and key_node.value != "<<":
                key = self.construct_object(key_node)
                if key in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key}` is given twice", problem_mark=key_node.start_mark
                    )
                seen.add(key)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        text = node.value.replace("_", "")
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def load_config(paths: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Config:
    """Merge the files in order, then `overrides`, and validate the result."""
    values: dict[str, Any] = {}
    for path in paths:
        values = _merged(values, _read(path))
    try:
        return Config.model_validate(_merged(values, overrides or {}))
    except ValidationError as error:
        # A value that fits no member of a union is reported once for each member.
        problems = {_place(detail): _explain(detail) for detail in reversed(error.errors())}
        lines = [f"  {place}: {problem}" for place, problem in reversed(problems.items())]
        heading = f"The config in {', '.join(map(str, paths))} is not valid:"
        raise GsqflowError("\n".join([heading, *lines])) from None


def _read(path: Path) -> Mapping[str, Any]:
    try:
        with open_text(path) as file:
            text = file.read()
        # Text pasted from a web page. YAML would blame another line, or take it for part of a key.
        if pasted := re.search(r"^[^#\n]*: *\u00a0|^ *\u00a0", text, re.MULTILINE):
            line = text.count("\n", 0, pasted.end()) + 1
            raise GsqflowError(f"{path}, line {line}: retype the no-break space as a plain one.")
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        starred = "alias" in f"{error.context} {error.problem}"
        hint = " Put quotes around a value that starts with `*`." if starred else ""
        raise GsqflowError(f"{path}, line {line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise GsqflowError(f"{path} is not YAML: {error}") from None
    if not isinstance(values, dict):
        raise GsqflowError(f"{path} must hold keys and values, such as `model: NAME`.")
    return values


def _merged(base: Mapping[Any, Any], changes: Mapping[Any, Any]) -> dict[str, Any]:
    """Merge deeply. Keys become text, so that layer 7 and layer "007" are one layer."""
    merged = dict(base)
    for key, value in changes.items():
        name = str(int(key)) if isinstance(key, str) and key.isdecimal() else str(key)
        if isinstance(value, Mapping):
            below = merged.get(name)
            value = _merged(below if isinstance(below, Mapping) else {}, value)
        merged[name] = value
    return merged


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, Section):
            yield from _keys(type(field.default), f"{prefix}{name}.")


def _place(detail: ErrorDetails) -> str:
    """Return the dotted key, without the names that pydantic adds for union members."""
    parts = detail["loc"]
    sections: list[type[Section]] = [Config, *ENTRIES.values()]
    names = {key.rpartition(".")[2] for section in sections for key in _keys(section)}
    mistyped = len(parts) - 1 if detail["type"] == "extra_forbidden" else None
    return ".".join(
        str(part)
        for index, part in enumerate(parts)
        if part in names or index == mistyped or (index and parts[index - 1] in LISTS)
    )


def _explain(detail: ErrorDetails) -> str:
    place = _place(detail)
    if detail["type"] == "extra_forbidden":
        return _explain_unknown(place)
    if detail["type"] == "missing" and place == "model":
        return "required: a hub id or a folder"
    if detail["type"] == "missing" and not place.endswith(("kappa", "tau")):
        return "required"
    if place == "keep_activations":
        expected = "expected false, all, or a number N for every Nth layer"
    elif place in ("cuda.compile", "cuda.graphs"):
        expected = "expected true, false or auto"
    elif place.endswith(("kappa", "tau")):
        expected = "expected two positive numbers, as in [4, 0.5]"
    elif detail["type"] in ("model_type", "dict_type"):
        expected = "expected keys and values below it"
    else:
        expected = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"{expected}; got {detail['input']!r}"


def _explain_unknown(place: str) -> str:
    entry = re.match(rf".*\b({'|'.join(ENTRIES)})\.\d+\.", place)
    known = list(_keys(ENTRIES[entry[1]], entry[0]) if entry else _keys(Config))
    parent, _, name = place.rpartition(".")
    siblings = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == parent}
    elsewhere = [key for key in known if key.rpartition(".")[2] == name]
    close = [siblings[match] for match in difflib.get_close_matches(name.lower(), siblings, n=1)]
    if guesses := elsewhere or close:
        return f"unknown key; did you mean {' or '.join(guesses)}?"
    return f"unknown key; the keys here are {', '.join(siblings)}"
