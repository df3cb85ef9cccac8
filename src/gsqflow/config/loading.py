"""From YAML files and command-line values to a validated config, or a clear message."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gsqflow.config.evaluation import NamedText
from gsqflow.config.schema import TABLES, Config, Include, Override
from gsqflow.config.text import Source
from gsqflow.config.values import Section, merged
from gsqflow.config.yaml_files import TOO_MUCH, is_within_limits, read_yaml
from gsqflow.errors import GsqflowError
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import TRAINABLE, UNQUANTIZED

# The keys whose values are numbered entries, and what an entry holds.
ENTRIES: dict[str, type[Section]] = {
    "layers": Override,
    "include": Include,
    "source": Source,
    "texts": NamedText,
}
# As pydantic names them.
LISTS = ("layers", "include", "exclude", "mixture", "table", "variants", "formats", "texts")
BUDGETS = {"steps", "epochs"}
KEEPING = {"keep_intermediates", "keep_hessians"}  # two names of one key
SIZES = {"target_size", "fit"}
NULLS = (None, "null", "Null", "NULL", "~")  # Snakemake leaves those of `--config` as text
REMOVED_KEYS = {
    "edition": "there are no editions any more. Delete this line: an existing output keeps the "
    "settings that it began with",
    "probe.windows": "target_bits no longer scores held-out windows. Delete this line",
}


def read_values(paths: Sequence[Path], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merge the files in order, and then `overrides`, in which null unsets a key."""
    if not is_within_limits(overrides):
        raise GsqflowError(f"The config can't be read: {TOO_MUCH}.")
    changes = _with_nulls(overrides or {})
    values: dict[str, Any] = reduce(with_changes, [*map(read_yaml, paths), changes], {})
    return _without_refused_nulls(values, changes, _refused_places(values)) if changes else values


def _with_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _with_nulls(value) if isinstance(value, Mapping) else None if value in NULLS else value
        for key, value in values.items()
    }


def _refused_places(values: Mapping[str, Any]) -> set[str]:
    try:
        Config.model_validate(values)
    except ValidationError as error:
        return {_place(detail) for detail in error.errors() if detail["type"] != "extra_forbidden"}
    return set()


def _without_refused_nulls(
    values: dict[str, Any], changes: Mapping[str, Any], refused: set[str], prefix: str = ""
) -> dict[str, Any]:
    """Where null is no value of a key, as it is of `distill.clip`, it brings the default back."""
    kept = dict(values)
    for key, change in changes.items():
        if change is None and f"{prefix}{key}" in refused:
            kept.pop(key, None)
        elif isinstance(change, Mapping) and isinstance(values.get(key), dict):
            kept[key] = _without_refused_nulls(values[key], change, refused, f"{prefix}{key}.")
    return kept


def origin_of(paths: Sequence[Path]) -> str:
    return f"The config in {', '.join(map(str, paths))}" if paths else "gsqflow's config"


def with_changes(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge deeply. Steps replace epochs, `fit` replaces `target_size`, and the other way round."""
    if any(map(changes.get, SIZES)):
        values = {key: value for key, value in values.items() if key not in SIZES - {*changes}}
    if changes.keys() & KEEPING:
        values = {key: value for key, value in values.items() if key not in KEEPING - {*changes}}
    result, changed = merged(values, changes), changes.get("gumbel")
    if isinstance(changed, Mapping) and changed.keys() & BUDGETS:
        result["gumbel"] = {
            k: v for k, v in result["gumbel"].items() if k not in BUDGETS - {*changed}
        }
    return result


def validated(values: Mapping[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        # A value that fits no member of a union is reported once for each member.
        problems = {_place(detail): _explain(detail) for detail in reversed(error.errors())}
        lines = [
            f"  {place or 'config'}: {problem}" for place, problem in reversed(problems.items())
        ]
        raise GsqflowError("\n".join([f"{origin} is not valid:", *lines])) from None


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if name == "tensor_types":  # which users state within `formats`
            continue
        yield prefix + (field.alias or name)
        for inner in () if name in ENTRIES else _sections_in(field.annotation):
            yield from _keys(inner, f"{prefix}{name}.")


def _sections_in(annotation: Any) -> list[type[Section]]:
    """Return the sections that a key takes, whether it needs one or may have other values."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for member in get_args(annotation) for section in _sections_in(member)]


def _place(detail: ErrorDetails) -> str:
    """Return the dotted key, without the names that pydantic adds for union members."""
    parts = ["formats" if part == "tensor_types" else part for part in detail["loc"]]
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
        return REMOVED_KEYS.get(place) or _explain_unknown(place)
    if detail["type"] == "missing" and place == "model":
        return "required: a hub id or a folder"
    if detail["type"] == "missing" and not place.endswith(("kappa", "tau")):
        return "required"
    if place == "target_size" and (name := str(detail["input"]).lower()) in (*TRAINABLE, *MIXES):
        return (
            f"expected a size such as 3.5GB or 3.2bpw, and {name.upper()} names types. For those, "
            f"leave out the size and add --config 'quant={{format: {name}}}'"
        )
    if place == "keep_activations":
        expected = "expected false, all, or a number N for every Nth layer"
    elif place in ("cuda.compile", "cuda.graphs"):
        expected = "expected true, false or auto"
    elif place.endswith("quant.bits"):
        expected = "should be 1, 'ternary', 2 to 6 or 8, or from 0.1 to 1 with `method: littlebit`"
    elif place in TABLES:
        types = ", ".join([*TRAINABLE, *UNQUANTIZED])
        expected = f"should be 2 to 6 or 8 bits, for mlx also as in 3g64, or one of {types}"
    elif place == "target_size":
        expected = "expected a size such as 80MB, 3.5GB, 4GiB or 3.2bpw, or a list of sizes"
    elif place == "baseline":
        expected = "expected llama-quantize, a GGUF file, or a list of those"
    elif place == "fit":
        expected = "expected keys and values, as in {memory: 12GB, context: 32768}"
    # A check of the whole config, or of a server, whose values may hold a pasted key or password.
    elif not place or place.endswith(("server", "server.url")):
        return detail["msg"].removeprefix("Value error, ")
    elif place.endswith(("kappa", "tau")):
        expected = "expected two positive numbers, as in [4, 0.5]"
    elif place == "distill":
        expected = "expected true, false, or keys and values, as in {steps: 300}"
    elif place in ("data", "distill.data", "train.data") and detail["type"] == "model_type":
        expected = "expected keys and values, as in {source: my-text.jsonl}"
    elif detail["type"] in ("model_type", "dict_type"):
        expected = "expected keys and values below it"
    else:
        expected = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"{expected}; got {detail['input']!r:.200}"


def _explain_unknown(place: str) -> str:
    entry = re.match(rf".*\b({'|'.join(ENTRIES)})\.[\w-]+\.", place)
    known = list(_keys(ENTRIES[entry[1]], entry[0]) if entry else _keys(Config))
    parent, _, name = place.rpartition(".")
    siblings = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == parent}
    elsewhere = [key for key in known if key.rpartition(".")[2] == name]
    close = [siblings[match] for match in difflib.get_close_matches(name.lower(), siblings, n=1)]
    if guesses := elsewhere or close:
        return f"unknown key; did you mean {' or '.join(guesses)}?"
    return f"unknown key; the keys here are {', '.join(siblings)}"
