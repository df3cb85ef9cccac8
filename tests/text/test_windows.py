import random
from collections import Counter

import numpy as np
import pytest
from support.chats import chat_tokenizer
from support.tiny import END, make_tokenizer

from gsqflow.text.documents import Passage
from gsqflow.text.splits import (
    apportion,
    documents_of,
    sample_passages,
    split_windows,
    unseen_windows,
)
from gsqflow.text.windows import Window, cut_windows


def cut(tokenizer, length, *passages):
    return [tokenizer.decode(each.tokens) for each in cut_windows(passages, tokenizer, length)]


def test_documents_are_joined_by_the_end_token_without_padding():
    passages = [Passage(body, n) for n, body in enumerate(("ab", "cdefghij", "k", "l"))]
    assert cut(make_tokenizer(), 4, *passages) == [f"ab{END}c", "defg", f"hij{END}"]
    windows = cut_windows(passages, make_tokenizer(), 4)
    assert [set(each.documents) for each in windows] == [{0, 1}, {1}, {1, 2}]


def test_the_parts_of_one_document_are_not_separated():
    assert cut(make_tokenizer("^"), 5, Passage("ab", 0), Passage("cd", 0, opens=False)) == ["^abcd"]


def test_every_window_opens_with_the_start_token_once():
    passages = Passage("abcde", 0), Passage("fg", 1), Passage("hijk", 2)
    assert cut(make_tokenizer("^"), 4, *passages) == ["^abc", f"^de{END}", f"^fg{END}", "^hij"]


@pytest.mark.parametrize("adds_start", [True, False])
def test_a_conversation_keeps_its_templates_start_and_end_and_stops_with_the_window(
    adds_start, tmp_path
):
    tokenizer = make_tokenizer("^" if adds_start else None)
    tokenizer.bos_token, tokenizer.chat_template = "^", "{{ messages[0].content }}"
    tokenizer.name_or_path = chat_tokenizer(tmp_path, None).name_or_path
    passages = [Passage(f"^{body}{END}\n", 0, is_chat=True) for body in ("abcdefg", "h", "ij")]
    assert cut(tokenizer, 6, *passages) == ["^abcde", f"^h{END}\n^i"]


def test_passages_are_sampled_evenly_and_by_the_seed():
    passages = [Passage("ab", number) for number in range(20)]
    draws = [[p.document for p in sample_passages(passages, 10, seed)] for seed in range(2000)]
    assert all(len(set(draw)) == 5 for draw in draws)
    firsts = Counter(draw[0] for draw in draws)
    assert len(firsts) == 20 and all(60 < count < 140 for count in firsts.values())
    assert draws[7] == [each.document for each in sample_passages(passages, 10, 7)]


@pytest.mark.parametrize("seed", range(30))
def test_held_out_windows_come_from_other_documents(seed):
    source = random.Random(seed)
    count = source.choice([4, 12, 200])
    passages = [
        Passage("a" * source.randint(800 // count, 1600 // count), source.getrandbits(60))
        for _ in range(count)
    ]
    windows = list(cut_windows(passages, make_tokenizer(), 16))
    source.shuffle(windows)
    training, held_out = split_windows(windows, 16, 4)
    assert (len(training), len(held_out)) == (16, 4)
    assert not documents_of(training) & documents_of(held_out)
    assert len(documents_of(training)) >= min(count - 2, 5)


def test_one_document_is_split_by_position():
    windows = [Window(np.array([n]), frozenset([7])) for n in range(10)]
    training, held_out = split_windows(windows, 7, 3)
    assert sorted(int(each.tokens[0]) for each in training + held_out) == list(range(10))


def test_shares_add_up_and_are_within_one_of_exact():
    source = random.Random(0)
    for _ in range(200):
        count, weights = (
            source.randint(1, 99),
            [source.uniform(0.01, 5) for _ in range(source.randint(1, 5))],
        )
        shares = apportion(count, weights)
        assert sum(shares) == count
        assert all(
            abs(s - count * w / sum(weights)) < 1 for s, w in zip(shares, weights, strict=True)
        )


@pytest.mark.parametrize("seed", range(25))
def test_evaluation_gets_exactly_the_windows_that_calibration_left(seed):
    source = np.random.default_rng(seed)
    tokens, (ours, theirs) = source.permutation(3000).astype(np.int32), source.integers(16, 90, 2)
    seen = np.stack([tokens[start : start + theirs] for start in source.integers(0, 2000, 9)])
    rows = tokens[: len(tokens) - len(tokens) % ours].reshape(-1, ours)
    expected = [row.tolist() for row in rows if not np.isin(row, seen).any()]
    unseen = unseen_windows(map(Window, rows), ours, seen, True)
    assert [window.tokens.tolist() for window in unseen] == expected


@pytest.mark.parametrize("length", [16, 24, 40])
def test_start_tokens_do_not_hide_shared_text(length):
    tokenizer, source = make_tokenizer("^"), random.Random(0)
    text = "".join(source.choices("abcdefgh", k=400))
    seen = np.stack([w.tokens for w in cut_windows([Passage(text[7:], 0)], tokenizer, 20)])
    windows = list(cut_windows([Passage(text, 0)], tokenizer, length))
    assert len(windows) > 9 and not list(unseen_windows(windows, length, seen, True))
