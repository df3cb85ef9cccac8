"""Cutting passages into windows of tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gsqflow.text.documents import Passage


@dataclass(frozen=True, eq=False)
class Window:
    tokens: np.ndarray
    documents: frozenset[int] = frozenset()
    opening: int = 0  # how many of its tokens were put before the text


def opening_tokens(tokenizer: Any) -> list[int]:
    """Return what the tokenizer puts before a text: its start token, or nothing."""
    marked, plain = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def cut_windows(passages: Iterable[Passage], tokenizer: Any, length: int) -> Iterator[Window]:
    """Join documents with the end token and cut them up, without padding.

    Each window opens as the model's inputs do, since models park attention on that first token.
    """
    usual, end, start = opening_tokens(tokenizer), tokenizer.eos_token_id, tokenizer.bos_token_id
    tokens: list[int] = []
    documents: set[int] = set()
    opening, added, last = usual, 0, list[int]()
    for passage in passages:
        # A chat template writes its own start token, even where the tokenizer adds none.
        marks = passage.opens and not passage.is_chat
        ids = tokenizer(passage.text, add_special_tokens=marks, verbose=False).input_ids
        if passage.opens:
            opening = [start] if passage.is_chat and ids[:1] == [start] else usual
            if last and end is not None and end not in last:
                ids = [end, *ids]
        last, position = ids[-2 if passage.is_chat else -1 :], 0
        while position < len(ids):
            if not tokens and ids[position : position + len(opening)] != opening:
                tokens, added = list(opening), len(opening)
            taken = ids[position : position + length - len(tokens)]
            tokens += taken
            position += len(taken)
            documents.add(passage.document)
            if len(tokens) == length:
                yield Window(np.array(tokens, np.int32), frozenset(documents), added)
                tokens, documents, added = [], set(), 0
