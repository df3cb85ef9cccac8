"""Make the windows of calibration, evaluation or distillation, keeping unseen text unseen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.config.text import GENERATED, SELF, SELF_CHAT, TRAIN_EXAMPLES, Source, Text
from gsqflow.errors import GsqflowError
from gsqflow.export.writer import Entry, write_file
from gsqflow.methods.self_chat.transcript import lines_of, windows_of
from gsqflow.methods.train.examples import read_examples
from gsqflow.methods.train.rows import Encoder, example_windows
from gsqflow.models.generation import generate_windows
from gsqflow.models.reasoning import read_reasoning
from gsqflow.models.sources.tokenizer import check_embedded, start_token
from gsqflow.planning.graph.result_files import CONVERSATIONS, EXAMPLES, TOKENS
from gsqflow.planning.graph.texts import TokenizeSettings
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.text.corpus import Corpus
from gsqflow.text.sources import text_name
from gsqflow.text.splits import apportion, documents_of, unseen_windows
from gsqflow.text.windows import Window, opening_tokens

GENERATION_ROUNDS = 4  # further rounds replace windows that repeat calibration text


def run(settings: TokenizeSettings, io: JobIO) -> Metrics:
    split = settings.split
    text = Text(source=io.sources.texts[split], length=settings.length)
    seed = derive_seed(settings.seed, "tokenize", split)
    splitter = Splitter(text, io, io.tokenizer(), seed)
    if split == "distillation":
        # These are streamed to disk, so that memory sets no limit.
        counts = settings.sequences, settings.own_held_out, settings.held_out
        count, rows = sum(counts), partial(splitter.distillation, *counts)
        write_file([Entry("tokens", "I32", [count, text.length], rows)], io.folder / TOKENS)
    else:
        if split == "calibration":
            windows = splitter.calibration(settings.sequences, settings.held_out)
        else:
            name = split.partition("-")[2]
            section = f"eval.texts.{name}" if name else "eval"
            windows = splitter.evaluation(settings.windows, section)
        count = len(windows)
        tokens = np.stack([window.tokens for window in windows]).astype(np.int32)
        splitter.check_tokens(tokens)
        documents = torch.tensor(sorted(documents_of(windows)), dtype=torch.int64)
        tensors = {"tokens": torch.from_numpy(tokens), "documents": documents}
        if any(window.unscored is not None for window in windows):
            tensors["scored"] = scored_positions(windows)
            if split != "calibration" and not tensors["scored"].any():
                raise GsqflowError(
                    f"No answer in {text_name(text)} begins within a window's {text.length} "
                    "tokens, and only answers are scored. Raise the text's `length`."
                )
        io.save(TOKENS, tensors)
    return {"text": text_name(text), "windows": count, "length": text.length}


def scored_positions(windows: list[Window]) -> Tensor:
    """Mark the positions that predict a scored token. The last goes by the token that it has."""
    scored = np.ones((len(windows), len(windows[0].tokens)), bool)
    for row, window in zip(scored, windows, strict=True):
        if window.unscored is not None:
            row[window.unscored] = False
    return torch.from_numpy(np.concatenate([scored[:, 1:], scored[:, -1:]], axis=1))


@dataclass(frozen=True)
class Splitter:
    """Draws each split's windows from the parts of a text."""

    text: Text
    io: JobIO
    tokenizer: Any
    seed: int

    def calibration(self, sequences: int, held_out: int) -> list[Window]:
        """Return the training windows, and then the held-out ones."""
        if [part.source for part in self.text.parts] == [SELF]:
            return self._shuffled(list(self._generated(range(sequences + held_out))))
        training: list[Window] = []
        unseen: list[Window] = []
        parts = zip(self.text.parts, self._counts(sequences), self._counts(held_out), strict=True)
        for number, (part, training_count, held_count) in enumerate(parts):
            count = training_count + held_count
            seed = derive_seed(self.seed, number)
            if part.source == TRAIN_EXAMPLES:
                trained = list(islice(self._examples("training"), training_count))
                held = list(islice(self._examples("held_out"), held_count))
            elif part.source in GENERATED:
                generated = list(islice(self._written(part, number, count), count))
                trained, held = generated[:training_count], generated[training_count:]
            else:
                trained, held = self._corpus(part).calibration(training_count, held_count, seed)
            need = f"data.sequences and data.held_out need {count}"
            self._check_enough(part, len(trained) + len(held), count, need)
            training += trained
            unseen += held
        return self._shuffled(training) + unseen

    def evaluation(self, total: int, section: str) -> list[Window]:
        """Return windows that calibration hasn't seen. `section` is the config's, for messages."""
        calibrated = self.io.inputs["calibration"].load(TOKENS)
        seen = calibrated["tokens"].cpu().numpy()
        used = set(calibrated["documents"].tolist()) if "documents" in calibrated else set()
        windows: list[Window] = []
        parts = zip(self.text.parts, self._counts(total), strict=True)
        for number, (part, count) in enumerate(parts):
            if part.source == TRAIN_EXAMPLES:
                # A repeated one would make the standard error look smaller.
                count = min(count, self.io.inputs["examples"].metrics["test"])
                drawn = list(islice(self._examples("test"), count))
            elif part.source in GENERATED:
                generated = self._written(part, number, count)
                drawn = list(islice(self._unseen(part, generated, seen), count))
            else:
                drawn = self._corpus(part).evaluation(count, seen, used)
            need = f"leaving out what calibration uses; {section}.windows needs {count}"
            self._check_enough(part, len(drawn), count, need)
            windows += drawn
        return windows

    def distillation(self, sequences: int, text_held_out: int, held_out: int) -> Iterator[Tensor]:
        """Yield the training windows, then this text's held-out ones, and last calibration's."""
        inputs = (
            self.io.inputs["calibration"],
            self.io.inputs["evaluation"],
            *self.io.several("texts"),
        )
        calibration, *scored = (result.load(TOKENS)["tokens"].cpu() for result in inputs)
        held, counts = calibration[-held_out:], self._counts(sequences)
        text_held: list[Tensor] = []
        parts = zip(self.text.parts, counts, self._counts(text_held_out), strict=True)
        for number, (part, trained, untrained) in enumerate(parts):
            count = trained + untrained
            if part.source in GENERATED:
                windows = self._written(part, number, count)
            else:
                corpus = self._corpus(part)
                windows = corpus.cut(corpus.passages("calibration", derive_seed(self.seed, number)))
            for seen in (held, *scored):
                windows = self._unseen(part, windows, seen.numpy())
            drawn = 0
            for drawn, window in enumerate(islice(windows, count), 1):
                self.check_tokens(window.tokens)
                tokens = torch.from_numpy(window.tokens.astype(np.int32))
                if drawn > trained:
                    text_held.append(tokens)
                else:
                    self.io.report(sum(counts[:number]) + drawn, sequences)
                    yield tokens
            further = f", and {untrained} more are held out" if untrained else ""
            need = (
                f"leaving out what is held out or scored; distill.data.sequences needs {trained}"
                f"{further}. Unless you state that key, it is steps x batch. Lower it to repeat "
                "the text"
            )
            self._check_enough(part, drawn, count, need)
        yield from text_held
        yield held

    def check_tokens(self, tokens: np.ndarray) -> None:
        rows = self.io.sources.shape.vocabulary
        check_embedded(self.tokenizer, [tokens.max()], rows, text_name(self.text))

    def _counts(self, count: int) -> list[int]:
        return apportion(count, [part.weight for part in self.text.parts])

    def _corpus(self, part: Source) -> Corpus:
        paths, workdir = self.io.sources.text_files[part.source], self.io.sources.workdir
        return Corpus(part, paths, workdir, self.tokenizer, self.text.length)

    def _unseen(
        self, part: Source, windows: Iterator[Window], seen: np.ndarray
    ) -> Iterator[Window]:
        if part.source in (SELF_CHAT, TRAIN_EXAMPLES):  # of which each split has its own
            return windows
        return unseen_windows(windows, self.text.length, seen, consecutive=part.source != SELF)

    def _written(self, part: Source, number: int, count: int) -> Iterator[Window]:
        """Yield at least `count` generated windows, for the part of that number."""
        if part.source == SELF_CHAT:
            return self._conversations
        if part.source == TRAIN_EXAMPLES:
            return self._examples("training")
        first = number << 32
        rounds = (
            range(first + n * count, first + (n + 1) * count) for n in range(GENERATION_ROUNDS)
        )
        return chain.from_iterable(map(self._generated, filter(None, rounds)))

    @cached_property
    def _conversations(self) -> Iterator[Window]:
        data = (self.io.inputs["conversations"].folder / CONVERSATIONS).read_bytes()
        return windows_of(lines_of(data), self.tokenizer, self.text.length)

    def _examples(self, split: str) -> Iterator[Window]:
        examples = list(read_examples(self.io.inputs["examples"].folder / EXAMPLES[split]))
        reasoning = read_reasoning(self.io.sources.model)
        assert reasoning
        return example_windows(examples, Encoder(self.tokenizer, reasoning), self.text.length)

    def _generated(self, samples: range) -> Iterator[Window]:
        opening, model = np.array(opening_tokens(self.tokenizer), np.int32), self.io.model()
        first, length = start_token(self.tokenizer), self.text.length - len(opening)
        for tokens in generate_windows(model, first, samples, length, self.seed, self.io.report):
            yield Window(np.concatenate([opening, tokens]), opening=len(opening))

    def _shuffled(self, windows: list[Window]) -> list[Window]:
        order = np.random.default_rng(self.seed).permutation(len(windows))
        return [windows[index] for index in order]

    def _check_enough(self, part: Source, drawn: int, wanted: int, need: str) -> None:
        if drawn < wanted:
            raise GsqflowError(
                f"Too little text: {part.source} gives {drawn} windows of {self.text.length} "
                f"tokens, {need}."
            )
