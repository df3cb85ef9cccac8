"""Drawing each split's windows from the parts of its text, keeping unseen text unseen."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gsqflow.config.text import GENERATED, SELF, SELF_CHAT, TRAIN_EXAMPLES, Source, Text
from gsqflow.errors import GsqflowError
from gsqflow.methods.train.examples import Example, read_examples
from gsqflow.methods.train.rows import Encoder, answered_within, example_windows
from gsqflow.models.reasoning import Reasoning
from gsqflow.models.sources.tokenizer import check_embedded
from gsqflow.planning.graph.result_files import EXAMPLES
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.user_files import UserFiles
from gsqflow.text.corpus import Corpus
from gsqflow.text.sources import text_name
from gsqflow.text.splits import LEAST_NEW, apportion, share_of_new_text, unseen_windows
from gsqflow.text.windows import Window

COMPARED_WINDOWS = 256  # the first of a source, which show whether it repeats itself
# Given a part, its number and a count, yields at least so many windows that the model writes.
Write = Callable[[Source, int, int], Iterator[Window]]


@dataclass(frozen=True)
class Splitter:
    split: str
    text: Text
    sources: UserFiles
    tokenizer: Any
    run_seed: int
    write: Write | None  # None leaves out what the model writes, for a trial before it is trained
    examples: tuple[Path, Reasoning] | None  # their folder, and how the trained model answers

    @property
    def seed(self) -> int:
        return split_seed(self.run_seed, self.split)

    def calibration(self, sequences: int, held_out: int) -> tuple[list[Window], list[Window]]:
        """Return the training windows and the held-out ones."""
        training: list[Window] = []
        unseen: list[Window] = []
        for number, part, (training_count, held_count) in self._parts(sequences, held_out):
            count = training_count + held_count
            seed = derive_seed(self.seed, number)
            if part.source == TRAIN_EXAMPLES:
                trained = list(islice(self._example_windows("training"), training_count))
                held = list(islice(self._example_windows("held_out"), held_count))
            elif part.source in GENERATED:
                generated = list(islice(self._written(part, number, count), count))
                trained, held = generated[:training_count], generated[training_count:]
            else:
                trained, held = self._corpus(part).calibration(training_count, held_count, seed)
            need = f"data.sequences and data.held_out need {count}"
            self._check_enough(part, len(trained) + len(held), count, need)
            self._check_windows(part, trained + held)
            training += trained
            unseen += held
        return shuffled(training, self.seed), unseen

    def evaluation(self, total: int, seen: np.ndarray, used: Collection[int]) -> list[Window]:
        """Return windows apart from calibration, which has `seen` tokens of `used` documents."""
        windows: list[Window] = []
        for number, part, (count,) in self._parts(total):
            if part.source == TRAIN_EXAMPLES:
                # A repeated one would make the standard error look smaller.
                count = min(count, len(self._examples("test")[0]))
                drawn = list(islice(self._example_windows("test"), count))
            elif part.source in GENERATED:
                generated = self._written(part, number, count)
                drawn = list(islice(self._unseen(part, generated, seen), count))
            else:
                drawn = self._corpus(part).evaluation(count, seen, used)
            need = f"leaving out what calibration uses; {self._section}.windows needs {count}"
            self._check_enough(part, len(drawn), count, need)
            self._check_windows(part, drawn)
            windows += drawn
        return windows

    def distillation(
        self, sequences: int, held_out: int, others: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield the training windows and then the held-out ones, apart from those of `others`."""
        held: list[np.ndarray] = []
        for number, part, (trained, untrained) in self._parts(sequences, held_out):
            count = trained + untrained
            if part.source in GENERATED:
                windows = self._written(part, number, count)
            else:
                corpus = self._corpus(part)
                windows = corpus.cut(corpus.passages("calibration", derive_seed(self.seed, number)))
            for seen in others:
                windows = self._unseen(part, windows, seen)
            drawn, first = 0, []
            for drawn, window in enumerate(islice(windows, count), 1):
                self._check_tokens(window)
                if drawn <= COMPARED_WINDOWS:
                    first.append(window)
                if drawn > trained:
                    held.append(window.tokens)
                else:
                    yield window.tokens
            further = f", and {untrained} more are held out" if untrained else ""
            need = (
                f"leaving out what is held out or scored; distill.data.sequences needs {trained}"
                f"{further}. Unless you state that key, it is steps x batch. Lower it to repeat "
                "the text"
            )
            self._check_enough(part, drawn, count, need)
            self._check_windows(part, first)
        yield from held

    @property
    def _section(self) -> str:
        """The config's, for messages."""
        if name := self.split.partition("-")[2]:
            return f"eval.texts.{name}"
        return {"calibration": "data", "evaluation": "eval"}.get(self.split, "distill.data")

    def _parts(self, *totals: int) -> Iterator[tuple[int, Source, list[int]]]:
        """Yield each part with its number, and its share of each of the totals."""
        weights = [part.weight for part in self.text.parts]
        shares = [apportion(total, weights) for total in totals]
        for number, part in enumerate(self.text.parts):
            if self.write or part.source not in (SELF, SELF_CHAT):
                yield number, part, [counts[number] for counts in shares]

    def _corpus(self, part: Source) -> Corpus:
        paths, workdir = self.sources.text_files[part.source], self.sources.workdir
        learns_marks = "training" in self.sources.texts
        return Corpus(part, paths, workdir, self.tokenizer, self.text.length, learns_marks)

    def _unseen(
        self, part: Source, windows: Iterator[Window], seen: np.ndarray
    ) -> Iterator[Window]:
        if part.source in (SELF_CHAT, TRAIN_EXAMPLES):  # of which each split has its own
            return windows
        return unseen_windows(windows, self.text.length, seen, consecutive=part.source != SELF)

    def _written(self, part: Source, number: int, count: int) -> Iterator[Window]:
        if part.source == TRAIN_EXAMPLES:
            return self._example_windows("training")
        assert self.write
        return self.write(part, number, count)

    def _examples(self, split: str) -> tuple[list[Example], Encoder]:
        """Return those whose answers begin within a window."""
        assert self.examples
        folder, reasoning = self.examples
        encoder, length = Encoder(self.tokenizer, reasoning), self.text.length
        if examples := answered_within(read_examples(folder / EXAMPLES[split]), encoder, length):
            return examples, encoder
        raise GsqflowError(
            f"No answer in {text_name(self.text)} begins within a window's {length} tokens. "
            f"Raise {self._section}.length."
        )

    def _example_windows(self, split: str) -> Iterator[Window]:
        return example_windows(*self._examples(split), self.text.length)

    def _check_enough(self, part: Source, drawn: int, wanted: int, need: str) -> None:
        if drawn < wanted:
            raise GsqflowError(
                f"Too little text: {part.source} gives {drawn} windows of {self.text.length} "
                f"tokens, {need}."
            )

    def _check_tokens(self, window: Window) -> None:
        rows = self.sources.shape.vocabulary
        check_embedded(self.tokenizer, [window.tokens.max()], rows, text_name(self.text))

    def _check_windows(self, part: Source, windows: Sequence[Window]) -> None:
        for window in windows:
            self._check_tokens(window)
        # Samples are drawn independently, and examples repeat only once all of them are in use.
        if part.source in (SELF, TRAIN_EXAMPLES):
            return
        if (share := share_of_new_text(windows[:COMPARED_WINDOWS])) < LEAST_NEW:
            advice = f"Take out what its documents repeat, or raise {self._section}.length."
            if part.source == SELF_CHAT and self.sources.chat_prompts:
                advice = "Give more prompts in self_chat.prompts, or take fewer windows."
            raise GsqflowError(
                f"{self._section}.source: the windows of {part.source} are nearly identical, with "
                f"only {share:.0%} of new text in each. {advice}"
            )


def split_seed(run_seed: int, split: str) -> int:
    return derive_seed(run_seed, "tokenize", split)


def shuffled(windows: Sequence[Window], seed: int) -> list[Window]:
    return [windows[index] for index in np.random.default_rng(seed).permutation(len(windows))]


def stacked(windows: Sequence[Window], length: int) -> np.ndarray:
    return np.array([window.tokens for window in windows], np.int32).reshape(-1, length)
