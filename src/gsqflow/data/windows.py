"""Cutting text into windows of tokens, and keeping evaluation apart from calibration."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from gsqflow.data.text import Piece

# A run of this many tokens in common counts as shared text; shorter ones are common phrases.
SHARED_RUN = 32
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


def cut_windows(pieces: Iterable[Piece], tokenizer: Any, length: int) -> Iterator[np.ndarray]:
    """Join documents with the end token and cut them up, without padding."""
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens: list[int] = []
    for number, piece in enumerate(pieces):
        ids = tokenizer(
            piece.text, add_special_tokens=piece.opens_document, verbose=False
        ).input_ids
        tokens += separator + ids if number and piece.opens_document else ids
        whole = len(tokens) - len(tokens) % length
        yield from np.array(tokens[:whole], np.int32).reshape(-1, length)
        del tokens[:whole]


def sample_windows(windows: Iterable[np.ndarray], count: int, seed: int) -> list[np.ndarray]:
    """Return up to `count` windows, drawn evenly and shuffled, holding no more in memory."""
    random = np.random.default_rng(seed)
    chosen: list[np.ndarray] = []
    for seen, window in enumerate(windows):
        if seen < count:
            chosen.append(window.copy())
        elif (slot := random.integers(seen + 1)) < count:
            chosen[slot] = window.copy()
    return [chosen[index] for index in random.permutation(len(chosen))]


def unseen_windows(
    windows: Iterable[np.ndarray], length: int, seen: np.ndarray, consecutive: bool
) -> Iterator[np.ndarray]:
    """Yield the windows that no run of tokens from the rows of `seen` touches.

    A run may straddle `consecutive` windows, so those are looked at with their neighbours' edges.
    """
    run = min(SHARED_RUN, length, seen.shape[1])
    known = np.unique(_run_hashes(seen, run))
    for window, context in _with_edges(windows, run - 1 if consecutive else 0):
        hashes = _run_hashes(context, run)
        if not np.any(known[np.searchsorted(known, hashes) % len(known)] == hashes):
            yield window


def _with_edges(
    windows: Iterable[np.ndarray], edge: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each window with itself extended by `edge` tokens, at most a window, on both sides."""
    if not edge:
        yield from ((window, window) for window in windows)
        return
    before = nothing = np.empty(0, np.int32)
    for window, after in pairwise(chain(windows, [nothing])):
        yield window, np.concatenate([before[-edge:], window, after[:edge]])
        before = window


def _run_hashes(tokens: np.ndarray, run: int) -> np.ndarray:
    count = max(0, tokens.shape[-1] - run + 1)
    hashes = np.zeros((*tokens.shape[:-1], count), np.uint64)
    for offset in range(run):
        hashes = hashes * _HASH_BASE + tokens[..., offset : offset + count].astype(np.uint64)
    return hashes
