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
    text = settings.text(io.sources.texts[split])
    seed = derive_seed(settings.seed, "tokenize", split)
    windows = Windows(text, io, io.tokenizer(), seed, settings.aligned)
    if split == "distillation":
        # These are streamed to disk, so that memory sets no limit.
        counts = settings.sequences, settings.own_held_out, settings.held_out
        count, rows = sum(counts), partial(windows.distillation, *counts)
        write_file([Entry("tokens", "I32", [count, text.length], rows)], io.folder / TOKENS)
    else:
        if split == "calibration":
            found = windows.calibration(settings.sequences, settings.held_out)
        else:
            name = split.partition("-")[2]
            found = windows.evaluation(settings.windows, f"eval.texts.{name}" if name else "eval")
        tokens, count = np.stack([window.tokens for window in found]).astype(np.int32), len(found)
        windows.check_tokens(tokens)
        documents = torch.tensor(sorted(documents_of(found)), dtype=torch.int64)
        tensors = {"tokens": torch.from_numpy(tokens), "documents": documents}
        if any(window.unscored is not None for window in found):
            tensors["scored"] = scored_positions(found)
            if split != "calibration" and not tensors["scored"].any():
                raise GsqflowError(
                    f"No answer in {text_name(text)} begins within a window's {text.length} "
                    "tokens, and only answers are scored. Raise the text's `length`."
                )
        io.save(TOKENS, tensors)
    return {"text": text_name(text), "windows": count, "length": text.length}


def scored_positions(windows: list[Window]) -> Tensor:
    """Mark those from which a scored token is predicted. The last goes by its own token."""
    plain = np.zeros(len(windows[0].tokens), bool)
    scored = ~np.stack([plain if each.unscored is None else each.unscored for each in windows])
    return torch.from_numpy(np.concatenate([scored[:, 1:], scored[:, -1:]], axis=1))


@dataclass(frozen=True)
class Windows:
    text: Text
    io: JobIO
    tokenizer: Any
    seed: int
    aligned: bool

    def calibration(self, sequences: int, held_out: int) -> list[Window]:
        if self.text.source == SELF:
            return self._shuffled(list(self._generated(range(sequences + held_out))))
        training: list[Window] = []
        unseen: list[Window] = []
        shares = zip(self.text.parts, self._shares(sequences), self._shares(held_out), strict=True)
        for number, (part, *counts) in enumerate(shares):
            seed = derive_seed(self.seed, number)
            if part.source == TRAIN_EXAMPLES:
                trained = list(islice(self._examples("training"), counts[0]))
                held = list(islice(self._examples("held_out"), counts[1]))
            elif part.source in GENERATED:
                made = list(islice(self._written(part, number, sum(counts)), sum(counts)))
                trained, held = made[: counts[0]], made[counts[0] :]
            else:
                trained, held = self._corpus(part).calibration(counts[0], counts[1], seed)
            need = f"data.sequences and data.held_out need {sum(counts)}"
            self._check_enough(part, len(trained) + len(held), sum(counts), need)
            training += trained
            unseen += held
        return self._shuffled(training) + unseen

    def evaluation(self, total: int, section: str) -> list[Window]:
        calibrated = self.io.inputs["calibration"].load(TOKENS)
        seen = calibrated["tokens"].cpu().numpy()
        used = set(calibrated["documents"].tolist()) if "documents" in calibrated else set()
        windows: list[Window] = []
        shares = zip(self.text.parts, self._shares(total), strict=True)
        for number, (part, count) in enumerate(shares):
            if part.source == TRAIN_EXAMPLES:
                # A repeated one would make the standard error look smaller.
                count = min(count, self.io.inputs["examples"].metrics["test"])
                found = list(islice(self._examples("test"), count))
            elif part.source in GENERATED:
                made = self._written(part, number, count)
                found = list(islice(self._unseen(part, made, seen), count))
            else:
                found = self._corpus(part).evaluation(count, seen, used)
            need = f"leaving out what calibration uses; {section}.windows needs {count}"
            self._check_enough(part, len(found), count, need)
            windows += found
        return windows

    def distillation(self, sequences: int, own_held_out: int, held_out: int) -> Iterator[Tensor]:
        """Yield one window at a time, then this text's held-out ones, and last calibration's."""
        inputs = (
            self.io.inputs["calibration"],
            self.io.inputs["evaluation"],
            *self.io.several("texts"),
        )
        calibration, *scored = (each.load(TOKENS)["tokens"].cpu() for each in inputs)
        held, counts = calibration[-held_out:], self._shares(sequences)
        own_held: list[Tensor] = []
        shares = zip(self.text.parts, counts, self._shares(own_held_out), strict=True)
        for number, (part, trained, untrained) in enumerate(shares):
            count = trained + untrained
            if part.source in GENERATED:
                windows = self._written(part, number, count)
            else:
                windows = self._corpus(part).streamed(derive_seed(self.seed, number))
            for seen in (held, *scored):
                windows = self._unseen(part, windows, seen.numpy())
            found = 0
            for found, window in enumerate(islice(windows, count), 1):
                self.check_tokens(window.tokens)
                tokens = torch.from_numpy(window.tokens.astype(np.int32))
                if found > trained:
                    own_held.append(tokens)
                else:
                    self.io.report(sum(counts[:number]) + found, sequences)
                    yield tokens
            further = f", and {untrained} more are held out" if untrained else ""
            need = (
                f"leaving out what is held out or scored; distill.data.sequences needs {trained}"
                f"{further}. Unless you state that key, it is steps x batch. Lower it to repeat "
                "the text"
            )
            self._check_enough(part, found, count, need)
        yield from own_held
        yield held

    def check_tokens(self, tokens: np.ndarray) -> None:
        rows = self.io.sources.shape.vocabulary
        check_embedded(self.tokenizer, [tokens.max()], rows, text_name(self.text))

    def _shares(self, count: int) -> list[int]:
        return apportion(count, [part.weight for part in self.text.parts])

    def _corpus(self, part: Source) -> Corpus:
        paths, workdir = self.io.sources.text_files[part.source], self.io.sources.workdir
        return Corpus(part, paths, workdir, self.tokenizer, self.text.length, self.aligned)

    def _unseen(
        self, part: Source, windows: Iterator[Window], seen: np.ndarray
    ) -> Iterator[Window]:
        if part.source in (SELF_CHAT, TRAIN_EXAMPLES):  # of which each split has its own
            return windows
        return unseen_windows(windows, self.text.length, seen, consecutive=part.source != SELF)

    def _written(self, part: Source, number: int, count: int) -> Iterator[Window]:
        """Yield at least `count` windows of the model's own, for the part of that number."""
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

    def _check_enough(self, part: Source, found: int, wanted: int, need: str) -> None:
        if found < wanted:
            raise GsqflowError(
                f"Too little text: {part.source} gives {found} windows of {self.text.length} "
                f"tokens, {need}."
            )
