"""The calibration and evaluation windows of one source of text."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from gsqflow.config.text import Source
from gsqflow.files import Readable
from gsqflow.log import logger
from gsqflow.text import documents, folders
from gsqflow.text.chat import render_chat, render_in_known_marks
from gsqflow.text.datasets import explained, find_split
from gsqflow.text.documents import Passage
from gsqflow.text.files import format_of, read_records
from gsqflow.text.sources import PRESETS, location
from gsqflow.text.splits import documents_of, sample_passages, split_windows, unseen_windows
from gsqflow.text.turns import lazy_turns
from gsqflow.text.windows import Window, abridged, cut_windows, without_boilerplate

# Calibration tokenizes a sample of its source: about four times the text that it needs.
SAMPLED_CHARACTERS_PER_TOKEN = 16
LEAST_SAMPLED_CHARACTERS = 1 << 22
STREAMED_SAMPLES = 4  # a data set may be endless, so only this many samples' worth is read
# Short passages spread a sample over a long document. Long ones tokenize much as the whole does.
PASSAGE_CHARACTERS = {"calibration": 1 << 15, "evaluation": 1 << 20}
FILES_AT_ONCE = 8  # of a data set, so that the little that is read of it comes from several
MOST_NAMED = 10  # of the skipped files, in the warning. The log names all.


class Corpus:
    def __init__(
        self,
        part: Source,
        paths: list[Path],
        workdir: Path,
        tokenizer: Any,
        length: int,
        learns_marks: bool = False,
    ) -> None:
        """Take the source's local files as `paths`. Its name is relative to `workdir`.

        A model that this run trains `learns_marks` for reasoning, if it knows none.
        """
        self._render = partial(render_chat if learns_marks else render_in_known_marks, tokenizer)
        self._part, self._tokenizer, self._length = part, tokenizer, length
        self._paths = [path for path in paths if format_of(path)]
        self._folder = workdir / location(part.source)
        self._dataset = None if paths else location(part.source)
        if folders.is_dataset_folder(self._folder):
            self._dataset = str(self._folder)
        self._has_named_skipped = False

    def cut(self, passages: Iterable[Passage]) -> Iterator[Window]:
        sizes = self._tokenizer, self._length
        return cut_windows(without_boilerplate(passages, *sizes), *sizes)

    def calibration(
        self, training: int, held_out: int, seed: int
    ) -> tuple[list[Window], list[Window]]:
        """Return up to as many training and held-out windows as asked, drawn at random."""
        tokens = (training + held_out) * self._length
        characters = max(LEAST_SAMPLED_CHARACTERS, SAMPLED_CHARACTERS_PER_TOKEN * tokens)
        passages = self._abridged(self.passages("calibration", seed))
        if self._dataset:
            passages = _first(passages, STREAMED_SAMPLES * characters)
        sample = sample_passages(passages, characters, seed)
        windows = list(self.cut(sample))
        order = np.random.default_rng(seed).permutation(len(windows))
        train, held = split_windows([windows[index] for index in order], training, held_out)
        shared = documents_of(train) & documents_of(held)
        if shared and len(train) == training and len(documents_of(windows)) > 1:
            self._warn_of_sharing("training and held-out")
        return train, held

    def evaluation(self, count: int, seen: np.ndarray, used: Collection[int]) -> list[Window]:
        """Return the first windows that share no text with `seen`, nor any `used` document."""

        def first(passages: Iterable[Passage]) -> list[Window]:
            windows = self.cut(passages)
            return list(
                islice(unseen_windows(windows, self._length, seen, consecutive=True), count)
            )

        passages = self.passages("evaluation")
        windows = first(passage for passage in passages if passage.document not in used)
        if len(windows) < count:
            windows = first(self.passages("evaluation"))
            if len(windows) == count and len(documents_of(windows)) > 1:
                self._warn_of_sharing("calibration and evaluation")
        return windows

    def passages(self, purpose: str, seed: int | None = None) -> Iterator[Passage]:
        """Yield passages as they are read: a file's in order, and a data set's shuffled."""
        size = max(PASSAGE_CHARACTERS[purpose], 8 * self._length)
        render = self._render if self._tokenizer.chat_template else None
        reading = self._part.text_field, render, size
        if not self._dataset:
            self._name_skipped(self._paths, "whose type can't be read, or that are hidden")
            for path in self._paths:
                yield from documents.file_passages(path, *reading)
            return
        source, split = self._part.source, find_split(self._dataset, self._part, purpose)
        self._name_skipped(split.files, f"that aren't in its split `{split.name}`")
        preset = PRESETS.get(source)
        with explained(source):
            if split.builder:
                yield from documents.record_passages(split.records(source, seed), *reading)
            elif preset and preset.rows_are_lines:
                lines = chain.from_iterable(map(read_records, split.files))
                yield from documents.joined_passages(lines, *reading)
            else:
                files = [documents.file_passages(file, *reading) for file in split.files]
                yield from chain(*files) if seed is None else _interleaved(files, seed)

    def _abridged(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Keep of each conversation what a window can use, so that long ones fill no sample."""
        turns = lazy_turns(self._tokenizer)
        for each in passages:
            text = abridged(each.text, turns(), self._length) if each.is_chat else each.text
            yield replace(each, text=text)

    def _name_skipped(self, read: Collection[Readable], reason: str) -> None:
        if self._has_named_skipped or not self._folder.is_dir():
            return
        self._has_named_skipped = True
        known = {Path(str(path)).resolve() for path in read}
        if self._dataset:
            known.add((self._folder / folders.CARD).resolve())
        inside = folders.entries(self._folder)
        names = [str(path) for path in inside if (self._folder / path).resolve() not in known]
        if len(names) > MOST_NAMED:
            logger.info("Skipped in %s: %s", self._part.source, ", ".join(names))
            names[MOST_NAMED:] = [f"and {len(names) - MOST_NAMED} more, which the job's log names"]
        if names:
            logger.warning(
                "%s: skipped the files %s: %s.", self._part.source, reason, ", ".join(names)
            )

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


def _interleaved(files: Sequence[Iterator[Passage]], seed: int) -> Iterator[Passage]:
    """Take the files in a random order, several at once, and a whole document from each in turn."""
    order = np.random.default_rng(seed).permutation(len(files))
    for start in range(0, len(order), FILES_AT_ONCE):
        group = [_documents(files[number]) for number in order[start : start + FILES_AT_ONCE]]
        for turn in zip_longest(*group, fillvalue=()):
            yield from chain(*turn)


def _documents(passages: Iterator[Passage]) -> Iterator[Iterable[Passage]]:
    """Group passages by document. Read a group to its end before asking for the next."""
    opened = 0

    def number(passage: Passage) -> int:
        nonlocal opened
        opened += passage.opens
        return opened

    return (document for _, document in groupby(passages, number))
