"""Cutting passages into windows of tokens."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any, TypeVar

import numpy as np

from gsqflow.errors import GsqflowError
from gsqflow.text.documents import Passage
from gsqflow.text.turns import Turns, lazy_turns

T = TypeVar("T", str, list[int])

CHARACTERS_PER_TOKEN = 10  # more than text has, so that so many fill a window
# What may precede a conversation's first answer, as shares of a window. The preamble is the system
# prompt and the tools, which are often the same in all conversations.
PREAMBLE_SHARE, QUESTION_SHARE = 1 / 4, 1 / 2
REPEATED_PREAMBLE_TOKENS = 32  # for one that the window holds already
COMPARED_QUESTIONS, KEPT_BOILERPLATE = 16, 128  # the latter in characters
MOST_UNANSWERED = 1000  # a source whose first so many conversations have no answer is given up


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
    preambles: set[str] = field(default_factory=set)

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
    Plain text runs on into the next window. A conversation doesn't: its rest is dropped, and what
    precedes its first answer is shortened, so that every window holds an answer.
    """
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    text_opening = opening = opening_tokens(tokenizer)
    turns = lazy_turns(tokenizer)
    draft, lacks_eos = _Draft(), False
    for passage in _answered(passages, turns):
        is_chat, preamble = passage.is_chat, ""
        if is_chat:
            text = abridged(passage.text, turns(), length)
            preamble = text[: turns().lead_in(text)[0]]
            tokens, unscored = _fitted(
                text, tokenizer, turns(), length, preamble in draft.preambles
            )
        else:
            tokens = tokenizer(
                passage.text, add_special_tokens=passage.opens, verbose=False
            ).input_ids
            unscored = [False] * len(tokens)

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
            draft.preambles.add(preamble)
            start = stop
            if len(draft.tokens) == length:
                yield draft.finished()
                draft = _Draft()
                if is_chat:
                    break


def _answered(passages: Iterable[Passage], turns: Callable[[], Turns]) -> Iterator[Passage]:
    """Pass over conversations without an answer, and refuse a source that has no others."""
    has_any, unanswered = False, 0
    for passage in passages:
        if not passage.is_chat or not turns().are_marked or turns().answer_spans(passage.text):
            has_any = True
            yield passage
        elif (unanswered := unanswered + 1) == MOST_UNANSWERED and not has_any:
            break
    if unanswered and not has_any:
        raise GsqflowError(
            f"No answer is in any of a text's first {unanswered:,} conversations. To have the "
            "model answer them, name their file as `self_chat.prompts`, with `source: self_chat`."
        )


def without_boilerplate(
    passages: Iterable[Passage], tokenizer: Any, length: int
) -> Iterator[Passage]:
    """Shorten the start and the end that a first question shares with a recent one.

    In data sets those are fixed instructions, which would crowd out the text between them.
    """
    turns, recent = lazy_turns(tokenizer), deque[str](maxlen=COMPARED_QUESTIONS)
    for passage in passages:
        if not passage.is_chat or not turns().are_marked:
            yield passage
            continue
        text, (start, stop) = passage.text, turns().lead_in(passage.text)
        stop = start + len(text[start:stop].rsplit(turns().marks.opening, 1)[0])
        question = text[start:stop]
        # About as many characters as make a quarter of a window.
        head = _long_shared_start(question, recent, length)
        rest = question[len(head) :]
        tail = _long_shared_start(rest[::-1], (other[::-1] for other in recent), length)[::-1]
        recent.append(question)
        parts = (
            _ends(head, KEPT_BOILERPLATE),
            rest.removesuffix(tail),
            _ends(tail, KEPT_BOILERPLATE),
        )
        yield replace(passage, text=text[:start] + "".join(parts) + text[stop:])


def _long_shared_start(text: str, others: Iterable[str], least: int) -> str:
    starts = (commonprefix([text, other]) for other in others)  # noqa: RUF071, as they are no paths
    return next((start for start in starts if len(start) >= least), "")


def abridged(conversation: str, turns: Turns, length: int) -> str:
    """Drop the characters that no window has room for, which spares tokenizing them."""
    question, answer = turns.lead_in(conversation)
    most = CHARACTERS_PER_TOKEN * length
    lead_in = conversation[:question], conversation[question:answer]
    return "".join(_ends(text, most) for text in lead_in) + conversation[answer : answer + most]


def window_tokens(conversation: str, tokenizer: Any, turns: Turns, length: int) -> int:
    """Return how many tokens a conversation, or a prompt for its next answer, takes of a window."""
    return len(_fitted(conversation, tokenizer, turns, length, False)[0])


def _fitted(
    conversation: str, tokenizer: Any, turns: Turns, length: int, repeats_preamble: bool
) -> tuple[list[int], list[bool]]:
    """Return what `encoded` does, with the preamble and the first question within their shares."""
    question, answer = (
        len(_tokens(tokenizer, conversation[:offset])) for offset in turns.lead_in(conversation)
    )
    tokens, unscored = encoded(conversation, tokenizer, turns, answer + length)
    most = int(PREAMBLE_SHARE * length)
    most = min(most, REPEATED_PREAMBLE_TOKENS) if repeats_preamble else most
    places = list(range(len(tokens)))
    kept = _ends(places[:question], most)
    kept += _ends(places[question:answer], int(QUESTION_SHARE * length)) + places[answer:]
    return [tokens[place] for place in kept], [unscored[place] for place in kept]


def _ends(whole: T, most: int) -> T:
    """Drop the middle of what is too long. The template's marks lie at both ends."""
    if len(whole) <= most:
        return whole
    return whole[: (most + 1) // 2] + whole[len(whole) - most // 2 :]


def encoded(
    conversation: str, tokenizer: Any, turns: Turns, used: int
) -> tuple[list[int], list[bool]]:
    """Return a conversation's tokens, and which of the first `used` lie outside the answers."""
    tokens, answers = _tokens(tokenizer, conversation), turns.answer_spans(conversation)
    unscored = np.full(len(tokens), turns.are_marked)
    for span in answers:
        # Not every tokenizer gives offsets, so count the tokens before each end of the answer.
        start, stop = (len(_tokens(tokenizer, conversation[:offset])) for offset in span)
        unscored[start:stop] = False
        if stop >= used:
            break
    return tokens, unscored.tolist()


def _tokens(tokenizer: Any, conversation: str) -> list[int]:
    # A chat template writes the special tokens itself.
    return tokenizer(conversation, add_special_tokens=False, verbose=False).input_ids
