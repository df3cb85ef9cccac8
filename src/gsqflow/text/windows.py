"""Cutting passages into windows of tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from gsqflow.text.documents import Passage
from gsqflow.text.turns import Turns


@dataclass(frozen=True, eq=False)
class Window:
    tokens: np.ndarray
    documents: frozenset[int] = frozenset()
    opening: int = 0  # how many of its tokens were put before the text
    unscored: np.ndarray | None = None  # marks the tokens of conversations that are no answer's


def opening_tokens(tokenizer: Any) -> list[int]:
    """Return what the tokenizer puts before a text: its start token, or nothing."""
    marked, plain = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def cut_windows(
    passages: Iterable[Passage], tokenizer: Any, length: int, aligned: bool = False
) -> Iterator[Window]:
    """Join documents with the end token and cut them up, without padding.

    Each window opens as the model's inputs do, since models park attention on that first token.
    If `aligned`, none opens within a conversation, whose rest is dropped where a window ends.
    """
    usual, end, start = opening_tokens(tokenizer), tokenizer.eos_token_id, tokenizer.bos_token_id
    turns = cache(partial(Turns, tokenizer))
    tokens: list[int] = []
    unscored: list[bool] = []
    documents: set[int] = set()
    opening, added, last = usual, 0, list[int]()
    for passage in passages:
        if (is_aligned := aligned and passage.is_chat) and not passage.opens:
            continue
        ids, skipped = encoded(passage, tokenizer, turns() if is_aligned else None, length)
        if passage.opens:
            opening = [start] if passage.is_chat and ids[:1] == [start] else usual
            if last and end is not None and end not in last and (tokens or not is_aligned):
                ids, skipped = [end, *ids], [is_aligned, *skipped]
        last, position = ids[-2 if passage.is_chat else -1 :], 0
        while position < len(ids):
            if not tokens and ids[position : position + len(opening)] != opening:
                tokens, unscored, added = list(opening), [is_aligned] * len(opening), len(opening)
            taken = slice(position, position := position + length - len(tokens))
            tokens += ids[taken]
            unscored += skipped[taken]
            documents.add(passage.document)
            if len(tokens) == length:
                marks = np.array(unscored) if any(unscored) else None
                yield Window(np.array(tokens, np.int32), frozenset(documents), added, marks)
                tokens, unscored, documents, added = [], [], set(), 0
                if is_aligned:
                    break


def encoded(
    passage: Passage, tokenizer: Any, turns: Turns | None, length: int
) -> tuple[list[int], list[bool]]:
    """Return its tokens, and for each whether it lies outside the answers that `turns` finds."""
    # A chat template writes its own start token, even where the tokenizer adds none.
    marks = passage.opens and not passage.is_chat
    encode = partial(tokenizer, add_special_tokens=marks, verbose=False)
    ids, spans = encode(passage.text).input_ids, turns.answer_spans(passage.text) if turns else []
    skipped = np.full(len(ids), bool(spans))  # a conversation without an answer counts whole
    for span in spans:
        # Not every tokenizer says where its tokens lie.
        first, stop = (len(encode(passage.text[:place]).input_ids) for place in span)
        skipped[first:stop] = False
        if stop >= length:  # no window holds more of a conversation
            break
    return ids, skipped.tolist()
