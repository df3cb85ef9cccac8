"""Make the windows of calibration, evaluation or distillation, keeping unseen text unseen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.config.text import SELF, SELF_CHAT, Source, Text
from gsqflow.export.writer import Entry, write_file
from gsqflow.methods.self_chat.transcript import lines_of, windows_of
from gsqflow.models.generation import generate_windows
from gsqflow.models.reasoning import read_reasoning
from gsqflow.models.sources.tokenizer import start_token
from gsqflow.planning.graph.result_files import CONVERSATIONS, TOKENS
from gsqflow.planning.graph.texts import TokenizeSettings
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.splitter import Splitter, shuffled, split_seed, stacked
from gsqflow.text.sources import text_name
from gsqflow.text.splits import documents_of
from gsqflow.text.windows import Window, opening_tokens

GENERATION_ROUNDS = 4  # further rounds replace windows that repeat calibration text


def run(settings: TokenizeSettings, io: JobIO) -> Metrics:
    split = settings.split
    text = Text(source=io.sources.texts[split], length=settings.length)
    if settings.is_held_out:
        tensors, count = io.inputs["calibration"].load(TOKENS), settings.windows
        io.save(TOKENS, {n: tensors[n][-count:] for n in ("tokens", "scored") if n in tensors})
        return {"text": text_name(text), "windows": count, "length": text.length}
    tokenizer = io.tokenizer()
    writer = Writer(io, tokenizer, text.length, split_seed(settings.seed, split))
    examples = None
    if "examples" in io.inputs and (reasoning := read_reasoning(io.sources.model)):
        examples = io.inputs["examples"].folder, reasoning
    splitter = Splitter(split, text, io.sources, tokenizer, settings.seed, writer.windows, examples)
    if split == "distillation":
        # These are streamed to disk, so that memory sets no limit.
        count = settings.sequences + settings.own_held_out + settings.held_out
        rows = partial(distillation_rows, settings, io, splitter)
        write_file([Entry("tokens", "I32", [count, text.length], rows)], io.folder / TOKENS)
    else:
        windows = drawn_windows(settings, io, splitter, writer)
        count = len(windows)
        documents = torch.tensor(sorted(documents_of(windows)), dtype=torch.int64)
        tokens = torch.from_numpy(stacked(windows, text.length))
        tensors = {"tokens": tokens, "documents": documents}
        if any(window.unscored is not None for window in windows):
            tensors["scored"] = scored_positions(windows)
        io.save(TOKENS, tensors)
    return {"text": text_name(text), "windows": count, "length": text.length}


def drawn_windows(
    settings: TokenizeSettings, io: JobIO, splitter: Splitter, writer: "Writer"
) -> list[Window]:
    """Return a scored text's windows, or calibration's with the held-out ones last."""
    if settings.split != "calibration":
        calibrated = io.inputs["calibration"].load(TOKENS)
        used = set(calibrated["documents"].tolist()) if "documents" in calibrated else set()
        return splitter.evaluation(settings.windows, calibrated["tokens"].cpu().numpy(), used)
    if [part.source for part in settings.parts] == [SELF]:
        samples = range(settings.sequences + settings.held_out)
        return shuffled(list(writer.sampled(samples)), splitter.seed)
    training, held_out = splitter.calibration(settings.sequences, settings.held_out)
    return training + held_out


def distillation_rows(
    settings: TokenizeSettings, io: JobIO, splitter: Splitter
) -> Iterator[Tensor]:
    """Yield the training windows, then this text's held-out ones, and last calibration's."""
    inputs = io.inputs["calibration"], io.inputs["evaluation"], *io.several("texts")
    calibration, *scored = (result.load(TOKENS)["tokens"].cpu() for result in inputs)
    held = calibration[-settings.held_out :]
    others = [tokens.numpy() for tokens in (held, *scored)]
    rows = splitter.distillation(settings.sequences, settings.own_held_out, others)
    for count, tokens in enumerate(rows, 1):
        io.report(min(count, settings.sequences), settings.sequences)
        yield torch.from_numpy(tokens.astype(np.int32))
    yield held


def scored_positions(windows: list[Window]) -> Tensor:
    """Mark the positions that predict a scored token. The last goes by the token that it has."""
    scored = np.ones((len(windows), len(windows[0].tokens)), bool)
    for row, window in zip(scored, windows, strict=True):
        if window.unscored is not None:
            row[window.unscored] = False
    return torch.from_numpy(np.concatenate([scored[:, 1:], scored[:, -1:]], axis=1))


@dataclass(frozen=True)
class Writer:
    """Gives the windows that the model writes."""

    io: JobIO
    tokenizer: Any
    length: int
    seed: int

    def windows(self, part: Source, number: int, count: int) -> Iterator[Window]:
        """Yield at least `count` windows, for the part of that number."""
        if part.source == SELF_CHAT:
            return self._conversations
        first = number << 32
        rounds = (
            range(first + n * count, first + (n + 1) * count) for n in range(GENERATION_ROUNDS)
        )
        return chain.from_iterable(map(self.sampled, filter(None, rounds)))

    def sampled(self, samples: range) -> Iterator[Window]:
        opening, model = np.array(opening_tokens(self.tokenizer), np.int32), self.io.model()
        first, length = start_token(self.tokenizer), self.length - len(opening)
        for tokens in generate_windows(model, first, samples, length, self.seed, self.io.report):
            yield Window(np.concatenate([opening, tokens]), opening=len(opening))

    @cached_property
    def _conversations(self) -> Iterator[Window]:
        data = (self.io.inputs["conversations"].folder / CONVERSATIONS).read_bytes()
        return windows_of(lines_of(data), self.tokenizer, self.length)
