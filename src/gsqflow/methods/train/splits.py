"""Choosing what is trained on, and what is held out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from gsqflow.errors import GsqflowError
from gsqflow.methods.train.examples import Example
from gsqflow.methods.train.rows import ENCODED_AT_ONCE, NO_LABEL, Encoder, Row
from gsqflow.models.sources.tokenizer import check_embedded
from gsqflow.text.documents import Passage
from gsqflow.text.turns import lazy_turns
from gsqflow.text.windows import CHARACTERS_PER_TOKEN, cut_windows, encoded

MOST_SET_ASIDE = 0.1  # of a short source, for each of the held-out and the test split
LEAST_CHARACTERS = 1 << 15  # that are tokenized of a long conversation


def fitting(
    examples: Iterable[Example], encoder: Encoder, length: int, rows: int
) -> tuple[list[Example], int]:
    """Return the examples of up to `length` tokens, and how many there were in all.

    `rows` are the embedding's.
    """
    kept, total, remaining = list[Example](), 0, iter(examples)
    while some := list(islice(remaining, ENCODED_AT_ONCE)):
        encoded, total = encoder.rows(some), total + len(some)
        check_embedded(encoder.tokenizer, (max(row.tokens) for row in encoded), rows, "train.data")
        kept += (each for each, row in zip(some, encoded, strict=True) if len(row.tokens) <= length)
    return kept, total


def split_examples(
    examples: Sequence[Example], most: int, held_out: int, test: int, seed: int
) -> dict[str, list[Example]]:
    """Split the examples so that no question is in two splits. Training gets up to `most`."""
    shuffled = [examples[n] for n in np.random.default_rng(seed).permutation(len(examples))]
    distinct = list({example.question: example for example in shuffled}.values())
    if len(distinct) < 3:
        raise GsqflowError(
            f"train.data has {len(distinct)} different questions. Training, holding out and "
            "testing need one each."
        )
    if len(distinct) < most + held_out + test:
        held_out, test = (held_out_count(len(distinct), each) for each in (held_out, test))
    aside = distinct[: test + held_out]
    unseen = {example.question for example in aside}
    training = [example for example in shuffled if example.question not in unseen]
    return {"training": training[:most], "held_out": aside[test:], "test": aside[:test]}


def text_rows(passages: Iterable[Passage], tokenizer: Any, length: int) -> Iterator[Row]:
    """Yield a row for each window of text, and for each conversation however long it is."""
    turns = lazy_turns(tokenizer)
    for is_chat, group in groupby(passages, lambda passage: passage.is_chat):
        if not is_chat:
            for window in cut_windows(group, tokenizer, length):
                yield Row(window.tokens.tolist(), window.tokens.tolist())
            continue
        for passage in group:
            text = passage.text[: max(LEAST_CHARACTERS, CHARACTERS_PER_TOKEN * length)]
            tokens, skipped = encoded(text, tokenizer, turns(), length)
            yield Row(tokens, np.where(skipped, NO_LABEL, tokens).tolist())


def held_out_count(available: int, wanted: int) -> int:
    """Return how many to set aside of a short source, most of which must be left to train on."""
    return min(wanted, max(1, int(MOST_SET_ASIDE * available)))
