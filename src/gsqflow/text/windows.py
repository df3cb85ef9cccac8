"""Cutting passages into windows of tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from gsqflow.text.documents import Passage
from gsqflow.text.turns import Turns


@dataclass(frozen=True, eq=False)
class Window:
    tokens: np.ndarray
    documents: frozenset[int] = frozenset()
    opening: int = 0  # how many start tokens were put before the text
    unscored: np.ndarray | None = None  # marks the tokens of conversations that are no answer's


@dataclass
class _Draft:
    """A window that is being filled."""

    tokens: list[int] = field(default_factory=list)
    unscored: list[bool] = field(default_factory=list)
    documents: set[int] = field(default_factory=set)
    opening: int = 0

    def finished(self) -> Window:
        tokens = np.array(self.tokens, np.int32)
        unscored = np.array(self.unscored) if any(self.unscored) else None
        return Window(tokens, frozenset(self.documents), self.opening, unscored)


def opening_tokens(tokenizer: Any) -> list[int]:
    """Return what the tokenizer puts before a text: its start token, or nothing."""
    marked, plain = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def cut_windows(passages: Iterable[Passage], tokenizer: Any, length: int) -> Iterator[Window]:
    """Join documents with the end token, and cut them into windows without padding.

    Each window opens as the model's inputs do, since that first token is an attention sink.
    Plain text runs on into the next window. A conversation doesn't: its rest is dropped.
    """
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    text_opening = opening = opening_tokens(tokenizer)
    turns = cache(partial(Turns, tokenizer))  # made on demand, as it needs a chat template
    draft, lacks_eos = _Draft(), False
    for passage in passages:
        is_chat = passage.is_chat
        if is_chat and not passage.opens:
            continue
        tokens, unscored = encoded(passage, tokenizer, turns() if is_chat else None, length)

        if passage.opens:
            # A chat template may write a start token where the tokenizer adds none.
            opening = [bos] if is_chat and tokens[:1] == [bos] else text_opening
            # End the document before, unless a conversation is about to open a window.
            if lacks_eos and (draft.tokens or not is_chat):
                tokens, unscored = [eos, *tokens], [is_chat, *unscored]
        ending = tokens[-2:] if is_chat else tokens[-1:]  # templates put a newline behind `eos`
        lacks_eos = bool(ending) and eos is not None and eos not in ending

        start = 0
        while start < len(tokens):
            if not draft.tokens and tokens[start : start + len(opening)] != opening:
                draft = _Draft(list(opening), [is_chat] * len(opening), opening=len(opening))
            stop = start + length - len(draft.tokens)
            draft.tokens += tokens[start:stop]
            draft.unscored += unscored[start:stop]
            draft.documents.add(passage.document)
            start = stop
            if len(draft.tokens) == length:
                yield draft.finished()
                draft = _Draft()
                if is_chat:
                    break


def encoded(
    passage: Passage, tokenizer: Any, turns: Turns | None, length: int
) -> tuple[list[int], list[bool]]:
    """Return a passage's tokens, and for each whether it lies outside a conversation's answers."""
    # A chat template writes the special tokens itself.
    add_special_tokens = passage.opens and not passage.is_chat
    encode = partial(tokenizer, add_special_tokens=add_special_tokens, verbose=False)
    tokens = encode(passage.text).input_ids
    answers = turns.answer_spans(passage.text) if turns else []
    unscored = np.full(len(tokens), bool(answers))  # a conversation without an answer counts whole
    for span in answers:
        # Not every tokenizer gives offsets, so count the tokens before each end of the answer.
        start, stop = (len(encode(passage.text[:offset]).input_ids) for offset in span)
        unscored[start:stop] = False
        if stop >= length:  # no window holds more of a conversation
            break
    return tokens, unscored.tolist()
