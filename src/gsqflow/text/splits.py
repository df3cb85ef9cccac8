"""Drawing windows, and keeping training, held-out and evaluation text apart."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from gsqflow.text.documents import Passage
from gsqflow.text.windows import Window

# A run of this many tokens in common counts as shared text; shorter ones are common phrases.
SHARED_RUN = 32
# A run that calibration holds this often, and in a tenth of its windows, is a prompt or a template.
BOILERPLATE_REPEATS = 4
# Held-out windows from all over a text may cost this fraction of it; else they come from one place.
MOST_SET_ASIDE = 0.2
# Windows are near-identical if less than this share of their runs is in no earlier window.
LEAST_NEW = 0.25
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Divide `count` by `weights`, giving what is left to the largest remainders."""
    exact = count * np.array(weights) / sum(weights)
    counts = np.floor(exact).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: count - counts.sum()]] += 1
    return counts.tolist()


def sample_passages(passages: Iterable[Passage], characters: int, seed: int) -> list[Passage]:
    """Return an even, shuffled sample of at least `characters`, holding little more in memory."""
    random = np.random.default_rng(seed)
    kept: list[tuple[float, int, Passage]] = []
    held = 0
    for number, passage in enumerate(passages):
        heapq.heappush(kept, (random.random(), number, passage))
        held += len(passage.text)
        while held - len(kept[0][2].text) >= characters:
            held -= len(heapq.heappop(kept)[2].text)
    return [replace(passage, opens=True) for *_, passage in sorted(kept)]


def split_windows(
    windows: Sequence[Window], training: int, held_out: int
) -> tuple[list[Window], list[Window]]:
    """Take training and held-out windows from shuffled ones, keeping their documents apart."""
    by_document = sorted(windows, key=lambda window: max(window.documents, default=0))
    for held in (windows[:held_out], by_document[:held_out]):
        taken = documents_of(held)
        apart = [
            window for window in windows if window not in held and not window.documents & taken
        ]
        if len(apart) >= max(training, (1 - MOST_SET_ASIDE) * len(windows) - held_out):
            break
    sharing = [window for window in windows if window not in held and window.documents & taken]
    return [*apart, *sharing][:training], list(held)


def documents_of(windows: Iterable[Window]) -> set[int]:
    return {document for window in windows for document in window.documents}


def share_of_new_text(windows: Sequence[Window]) -> float:
    """Return the share of runs, in the windows after the first, that no earlier window holds."""
    if len(windows) < 2:
        return 1.0
    tokens = np.stack([window.tokens for window in windows])
    hashes = _run_hashes(tokens, min(SHARED_RUN, tokens.shape[1] // 2))
    _, first, which = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    first_window = (first // hashes.shape[1])[which].reshape(hashes.shape)
    return float(np.mean(first_window[1:] == np.arange(1, len(windows))[:, None]))


def unseen_windows(
    windows: Iterable[Window], length: int, seen: np.ndarray, consecutive: bool
) -> Iterator[Window]:
    """Yield the windows that no run of tokens from the rows of `seen` touches.

    A run may straddle `consecutive` windows, so those are looked at with their neighbours' edges.
    """
    run = min(SHARED_RUN, length - 1, seen.shape[1] - 1)  # one token may be an added start token
    known = _distinctive_runs(seen, run)
    for window, contexts in _with_edges(windows, run - 1 if consecutive else 0):
        hashes = np.concatenate([_run_hashes(context, run) for context in contexts])
        if np.array_equal(known.searchsorted(hashes, "left"), known.searchsorted(hashes, "right")):
            yield window


def _distinctive_runs(seen: np.ndarray, run: int) -> np.ndarray:
    """Return the sorted hashes of runs, except those that touch boilerplate."""
    hashes = _run_hashes(seen, run)
    values, counts = np.unique(hashes, return_counts=True)
    common = np.isin(hashes, values[counts >= max(BOILERPLATE_REPEATS, len(seen) // 10)])
    touching = common.copy()
    for offset in range(1, run):
        touching[:, offset:] |= common[:, :-offset]
        touching[:, :-offset] |= common[:, offset:]
    return np.unique(hashes[~touching])


def _with_edges(windows: Iterable[Window], edge: int) -> Iterator[tuple[Window, list[np.ndarray]]]:
    """Pair each window with itself, and with its text extended by `edge` tokens on both sides."""
    if not edge:
        yield from ((window, [window.tokens]) for window in windows)
        return
    before = nothing = np.empty(0, np.int32)
    for window, following in pairwise(chain(windows, [Window(nothing)])):
        text, after = window.tokens[window.opening :], following.tokens[following.opening :]
        yield window, [window.tokens, np.concatenate([before[-edge:], text, after[:edge]])]
        before = text


def _run_hashes(tokens: np.ndarray, run: int) -> np.ndarray:
    count = max(0, tokens.shape[-1] - run + 1)
    hashes = np.zeros((*tokens.shape[:-1], count), np.uint64)
    for offset in range(run):
        hashes = hashes * _HASH_BASE + tokens[..., offset : offset + count].astype(np.uint64)
    return hashes
