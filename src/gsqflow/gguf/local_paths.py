"""Taking local paths out of a GGUF file's metadata. Free of torch.

The converter copies them from the model's card, often respelled, and llama-quantize notes its own.
"""

import re
from dataclasses import replace
from typing import Any

from gsqflow.gguf.assembly import GgufFile

FILE_NAMES = ("quantize.imatrix.file", "quantize.imatrix.dataset")
SOURCES = ("general.base_model", "general.dataset")  # each has a count, and numbered groups of keys

_HUB = r"https://huggingface\.co/"
_SUFFIX = r"\.(?:jsonl?|txt|csv|tsv|parquet|arrow|gz|zst|dat|bin|pt|gguf|safetensors|ya?ml)\b"
# The converter takes any path for a hub id, and makes such an address of it.
_FALSE_ADDRESS = re.compile(rf"{_HUB}(?:[/~.]|\w:|\S*\\|[^/\s]+/[^/\s]+{_SUFFIX})", re.IGNORECASE)
_ADDRESS = re.compile(r"https?://\S+")
# One slash between two words is no sign of a path, since a hub id has it too.
_PATH = re.compile(rf"\\|(?<!\w)/[\w.]|/\S*/|/\S*{_SUFFIX}", re.IGNORECASE)


def without_paths(file: GgufFile) -> GgufFile:
    """Return the file without the values that hold a path. The tokenizer's are left as they are."""
    for source in SOURCES:
        file = _with_public_sources(file, source)
    changes: dict[str, Any] = dict.fromkeys(FILE_NAMES)
    for key in file.entries:
        if key.startswith("tokenizer.") or key in FILE_NAMES:
            continue
        if isinstance(value := file.value(key), list):
            if any(map(holds_path, value)):
                changes[key] = [item for item in value if not holds_path(item)] or None
        elif holds_path(value):
            # llama.cpp knows a few models by their names.
            last_part = re.split(r"[/\\]", value.rstrip("/\\"))[-1]
            changes[key] = last_part if key == "general.name" else None
    return file.with_values(changes)


def _with_public_sources(file: GgufFile, source: str) -> GgufFile:
    """Keep only the base models, or the data sets, that have an address on the web."""
    groups: dict[str, dict[str, str]] = {}  # the file's keys, by number and field
    for key in file.entries:
        if found := re.fullmatch(rf"{re.escape(source)}\.(\d+)\.(.+)", key):
            groups.setdefault(found[1], {})[found[2]] = key
    public = [
        group
        for group in groups.values()
        if _is_public({field: str(file.value(key)) for field, key in group.items()})
    ]
    if len(public) == len(groups):
        return file
    entries = {k: v for k, v in file.entries.items() if not k.startswith(f"{source}.")}
    for number, group in enumerate(public):
        entries |= {f"{source}.{number}.{field}": file.entries[key] for field, key in group.items()}
    return replace(file, entries=entries).with_values({f"{source}.count": len(public) or None})


def _is_public(fields: dict[str, str]) -> bool:
    has_address = any(_ADDRESS.match(fields.get(name, "")) for name in ("repo_url", "url"))
    is_nested = "/" in fields.get("name", "")  # which is all that follows a path's first folder
    return has_address and not is_nested and not any(map(holds_path, fields.values()))


def holds_path(value: object) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_FALSE_ADDRESS.search(value) or _PATH.search(_ADDRESS.sub("", value)))
