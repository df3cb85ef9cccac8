"""The calibration and evaluation windows of one source of text."""

import logging
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from gsqflow.config.text import Source
from gsqflow.text import documents
from gsqflow.text.chat import render_chat
from gsqflow.text.datasets import dataset_records
from gsqflow.text.documents import Passage
from gsqflow.text.sources import PRESETS, is_dataset_folder, location
from gsqflow.text.splits import documents_of, sample_passages, split_windows, unseen_windows
from gsqflow.text.windows import Window, cut_windows

logger = logging.getLogger(__name__)

# Calibration tokenizes a sample of its source: about four times the text that it needs.
SAMPLED_CHARACTERS_PER_TOKEN = 16
LEAST_SAMPLED_CHARACTERS = 1 << 22
STREAMED_SAMPLES = 4  # a data set may be endless, so only this many samples' worth is read
# Short passages spread a sample over a long document. Long ones tokenize much as the whole does.
PASSAGE_CHARACTERS = {"calibration": 1 << 15, "evaluation": 1 << 20}


class Corpus:
    def __init__(
        self, part: Source, paths: list[Path], workdir: Path, tokenizer: Any, length: int
    ) -> None:
        """`paths` are the source's local files, and `workdir` what its name is relative to."""
        self._part, self._tokenizer, self._length = part, tokenizer, length
        self._paths = paths
        folder = workdir / location(part.source)
        self._dataset = None if self._paths else location(part.source)
        if is_dataset_folder(folder):
            self._dataset = str(folder)

    def calibration(
        self, training: int, held_out: int, seed: int
    ) -> tuple[list[Window], list[Window]]:
        """Return up to as many training and held-out windows as asked, drawn at random."""
        tokens = (training + held_out) * self._length
        characters = max(LEAST_SAMPLED_CHARACTERS, SAMPLED_CHARACTERS_PER_TOKEN * tokens)
        passages = self._passages("calibration", seed)
        if self._dataset:
            passages = _first(passages, STREAMED_SAMPLES * characters)
        sample = sample_passages(passages, characters, seed)
        windows = list(cut_windows(sample, self._tokenizer, self._length))
        order = np.random.default_rng(seed).permutation(len(windows))
        trained, held = split_windows([windows[index] for index in order], training, held_out)
        shared = documents_of(trained) & documents_of(held)
        if shared and len(trained) == training and len(documents_of(windows)) > 1:
            self._warn_of_sharing("training and held-out")
        return trained, held

    def streamed(self, seed: int) -> Iterator[Window]:
        """Yield windows as they are read: a file's in order, and a data set's shuffled."""
        return cut_windows(self._passages("calibration", seed), self._tokenizer, self._length)

    def evaluation(self, count: int, seen: np.ndarray, used: Collection[int]) -> list[Window]:
        """Return the first windows that share no text with `seen`, nor any `used` document."""

        def first(passages: Iterable[Passage]) -> list[Window]:
            windows = cut_windows(passages, self._tokenizer, self._length)
            return list(
                islice(unseen_windows(windows, self._length, seen, consecutive=True), count)
            )

        windows = first(each for each in self._passages("evaluation") if each.document not in used)
        if len(windows) < count:
            windows = first(self._passages("evaluation"))
            if len(windows) == count and len(documents_of(windows)) > 1:
                self._warn_of_sharing("calibration and evaluation")
        return windows

    def _passages(self, purpose: str, seed: int | None = None) -> Iterator[Passage]:
        size = max(PASSAGE_CHARACTERS[purpose], 8 * self._length)
        reading = self._part.text_field, partial(render_chat, self._tokenizer), size
        if not self._dataset:
            return chain.from_iterable(documents.file_passages(p, *reading) for p in self._paths)
        preset = PRESETS.get(self._part.source)
        if preset and preset.rows_are_lines:
            lines = dataset_records(self._dataset, self._part, purpose, None)
            return documents.joined_passages(lines, *reading)
        records = dataset_records(self._dataset, self._part, purpose, seed)
        return documents.record_passages(records, *reading)

    def _warn_of_sharing(self, splits: str) -> None:
        logger.warning(
            "%s has too few documents to keep %s windows in different ones; "
            "they hold different parts of the same documents.",
            self._part.source,
            splits,
        )


def _first(passages: Iterable[Passage], characters: int) -> Iterator[Passage]:
    for passage in passages:
        yield passage
        if (characters := characters - len(passage.text)) <= 0:
            return
