"""Which scored windows hold text that the model was trained on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from gsqflow.methods.train.examples import read_examples
from gsqflow.methods.train.rows import Encoder, Row
from gsqflow.models.reasoning import Reasoning
from gsqflow.planning.graph.result_files import EXAMPLES, TOKENS
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.text.splits import SHARED_RUN

TOKEN_BYTES = 4
SEEN_SPLITS = ("training", "held_out")  # the second decides which step is kept


def training_overlap(io: JobIO, windows: Tensor, scored: Tensor | None) -> Metrics:
    if "training" not in io.inputs:
        return {}
    return {"seen_in_training": count_seen(windows, scored, _training_rows(io))}


def _training_rows(io: JobIO) -> Iterator[list[int]]:
    data = io.inputs["training"]
    for split in SEEN_SPLITS:
        if TOKENS in data.record.files:
            stored = data.open()
            for number in range(stored.shape(split)[0]):
                yield (
                    Row(*stored.read(split, range(number, number + 1))[0].tolist()).trimmed().tokens
                )
        else:
            encoder = Encoder(io.tokenizer(), Reasoning())
            for example in read_examples(data.folder / EXAMPLES[split]):
                yield encoder.rows([example])[0].tokens


def count_seen(windows: Tensor, scored: Tensor | None, rows: Iterable[Sequence[int]]) -> int:
    """Count the windows that share a run of tokens with any of `rows`, or hold a shorter one whole.

    A run counts only if it ends in a scored token, so that a system prompt doesn't.
    """
    run = min(SHARED_RUN, windows.shape[1] - 1)  # one token may be an added start token
    texts, places = [_as_bytes(window) for window in windows.tolist()], defaultdict(set)
    for number, text in enumerate(texts):
        counts = [True] * windows.shape[1] if scored is None else scored[number].tolist()
        for end, piece in _runs(text, run):
            if counts[end - 1]:  # a position predicts the next token
                places[piece].add(number)
    seen: set[int] = set()
    for row in map(_as_bytes, rows):
        if len(row) < run * TOKEN_BYTES:
            seen.update(number for number, text in enumerate(texts) if row in text)
        for _, piece in _runs(row, run):
            seen.update(places.get(piece, ()))
    return len(seen)


def _as_bytes(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, np.int32).tobytes()


def _runs(text: bytes, run: int) -> Iterator[tuple[int, bytes]]:
    """Yield the place of each run's last token, and the run."""
    for stop in range(run, len(text) // TOKEN_BYTES + 1):
        yield stop - 1, text[(stop - run) * TOKEN_BYTES : stop * TOKEN_BYTES]
