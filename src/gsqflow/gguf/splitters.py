"""The ways of splitting text that gsqflow knows llama.cpp's names of."""

from collections.abc import Iterator
from typing import Any

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has each way of splitting text built in, under a name.
SPLITTERS = {
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WITH_MARKS,): "qwen35",
    ("single digits", "words"): "smollm",
    ("words",): "gpt-2",
}


def splitter_of(description: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for how a tokenizer.json splits text, if it is one of SPLITTERS."""
    return SPLITTERS.get(tuple(_splits(description.get("pre_tokenizer"))))


def _splits(step: dict[str, Any] | None) -> Iterator[str]:
    """Name each step of a pre-tokenizer that splits text."""
    if not step:
        return
    if step["type"] == "Sequence":
        for inner in step["pretokenizers"]:
            yield from _splits(inner)
    elif step["type"] == "Split":
        yield step["pattern"].get("Regex", "")
    elif step["type"] == "Digits" and step["individual_digits"]:
        yield "single digits"
    elif step["type"] != "ByteLevel" or step["add_prefix_space"]:
        yield "unknown"
    elif step.get("use_regex", True):
        yield "words"
