import json
import random
from collections import Counter

import numpy as np
import pytest
from support.tiny import END, make_text, make_tokenizer

from gsqflow.data import text
from gsqflow.data.text import Piece, read_pieces
from gsqflow.data.windows import cut_windows, sample_windows, unseen_windows
from gsqflow.errors import GsqflowError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n  \n"])
def test_jsonl_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    source = random.Random(0)
    documents = ["".join(source.choices('a é\n\u2028"😀', k=30)) for _ in range(10)]
    lines = [json.dumps({"body": body}, ensure_ascii=source.random() < 0.5) for body in documents]
    (tmp_path / "a.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert [piece.text for piece in read_pieces(tmp_path / "a.jsonl", "body")] == documents


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"content": "x"}', 'there is no "text" field, only content'),
        (b'{"text": null}', '"text" is null'),
        (b'["x"]', "expected an object"),
        (b'{"text": "caf\xe9"}', "this is not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(GsqflowError, match=f"a.jsonl, line 2: {message}"):
        list(read_pieces(tmp_path / "a.jsonl", "text"))


def test_a_long_txt_file_is_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 50)
    content, tokenizer = "\n".join(make_text(n, 5) for n in range(30)), make_tokenizer()
    (tmp_path / "a.txt").write_text(content)
    tokens = np.concatenate(list(cut_windows(read_pieces(tmp_path / "a.txt", ""), tokenizer, 1)))
    assert tokenizer.decode(tokens) == content


def test_documents_are_joined_by_the_end_token_without_padding():
    tokenizer, pieces = (
        make_tokenizer(),
        [Piece(body, True) for body in ("ab", "cdefghij", "k", "l")],
    )
    windows = [tokenizer.decode(window) for window in cut_windows(pieces, tokenizer, 4)]
    assert windows == [f"ab{END}c", "defg", f"hij{END}"]


def test_windows_are_sampled_evenly():
    windows = np.arange(20).reshape(20, 1)
    draws = [[int(w[0]) for w in sample_windows(windows, 5, seed)] for seed in range(2000)]
    assert all(len(set(draw)) == 5 for draw in draws)
    firsts = Counter(draw[0] for draw in draws)
    assert len(firsts) == 20 and all(60 < count < 140 for count in firsts.values())


@pytest.mark.parametrize("seed", range(25))
def test_evaluation_gets_exactly_the_windows_that_calibration_left(seed):
    source = np.random.default_rng(seed)
    tokens, (ours, theirs) = source.permutation(3000).astype(np.int32), source.integers(16, 90, 2)
    seen = np.stack([tokens[start : start + theirs] for start in source.integers(0, 2000, 9)])
    windows = tokens[: len(tokens) - len(tokens) % ours].reshape(-1, ours)
    expected = [window.tolist() for window in windows if not np.isin(window, seen).any()]
    assert [window.tolist() for window in unseen_windows(windows, ours, seen, True)] == expected
