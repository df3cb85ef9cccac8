"""Make the windows of calibration, evaluation or distillation, keeping unseen text unseen."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from gsqflow.config.text import SELF, Text
from gsqflow.errors import GsqflowError
from gsqflow.export.writer import Entry, write_file
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.generation import generate_windows
from gsqflow.models.tokenizer import load_tokenizer, start_token
from gsqflow.seeds import derive_seed
from gsqflow.tensor_files import TOKENS
from gsqflow.text.corpus import Corpus
from gsqflow.text.sources import text_name
from gsqflow.text.splits import apportion, documents_of, unseen_windows
from gsqflow.text.windows import Window, opening_tokens

GENERATION_ROUNDS = 4  # further rounds replace windows that repeat calibration text


def run(job: JobIO) -> Metrics:
    seed = derive_seed(job.config.seed, "tokenize", job.settings["split"])
    tokenizer = load_tokenizer(job.spec.model.folder, job.config.trust_remote_code)
    if job.settings["split"] == "distillation":
        return distillation(job, tokenizer, seed)
    calibrating = job.settings["split"] == "calibration"
    text = job.config.data if calibrating else job.config.eval
    windows = (calibration if calibrating else evaluation)(job, tokenizer, seed)
    tokens = np.stack([window.tokens for window in windows]).astype(np.int32)
    documents = torch.tensor(sorted(documents_of(windows)), dtype=torch.int64)
    job.save(TOKENS, {"tokens": torch.from_numpy(tokens), "documents": documents})
    return {"text": text_name(text), "windows": len(windows), "length": text.length}


def calibration(job: JobIO, tokenizer: Any, seed: int) -> list[Window]:
    data = job.config.data
    if data.source == SELF:
        count = data.sequences + data.held_out
        return shuffled(list(generated(job, tokenizer, data, range(count), seed)), seed)
    training: list[Window] = []
    held_out: list[Window] = []
    weights = [part.weight for part in data.parts]
    shares = zip(apportion(data.sequences, weights), apportion(data.held_out, weights), strict=True)
    for number, (part, counts) in enumerate(zip(data.parts, shares, strict=True)):
        corpus = Corpus(job.spec, part, tokenizer, data.length)
        trained, held = corpus.calibration(*counts, derive_seed(seed, number))
        need = f"data.sequences and data.held_out need {sum(counts)}"
        check_enough(part.source, len(trained) + len(held), sum(counts), data.length, need)
        training += trained
        held_out += held
    return shuffled(training, seed) + held_out


def evaluation(job: JobIO, tokenizer: Any, seed: int) -> list[Window]:
    text, calibrated = job.config.eval, job.load("calibration", TOKENS)
    seen = calibrated["tokens"].cpu().numpy()
    used = set(calibrated["documents"].tolist()) if "documents" in calibrated else set()
    windows: list[Window] = []
    counts = apportion(text.windows, [part.weight for part in text.parts])
    for part, count in zip(text.parts, counts, strict=True):
        if part.source == SELF:
            made = generated_in_rounds(job, tokenizer, text, count, seed)
            found = list(islice(unseen_windows(made, text.length, seen, consecutive=False), count))
        else:
            found = Corpus(job.spec, part, tokenizer, text.length).evaluation(count, seen, used)
        need = f"leaving out what calibration uses; eval.windows needs {count}"
        check_enough(part.source, len(found), count, text.length, need)
        windows += found
    return windows


def distillation(job: JobIO, tokenizer: Any, seed: int) -> Metrics:
    """Stream windows to disk, so that memory sets no limit. Calibration's held-out ones follow."""
    text = job.config.distill_text
    assert text
    held_out = job.load("calibration", TOKENS)["tokens"][-text.held_out :].cpu()
    unseen = held_out.numpy(), job.load("evaluation", TOKENS)["tokens"].cpu().numpy()
    counts = apportion(text.sequences, [part.weight for part in text.parts])

    def rows() -> Iterator[torch.Tensor]:
        for number, (part, count) in enumerate(zip(text.parts, counts, strict=True)):
            if part.source == SELF:
                windows = generated_in_rounds(job, tokenizer, text, count, seed)
            else:
                corpus = Corpus(job.spec, part, tokenizer, text.length)
                windows = corpus.streamed(derive_seed(seed, number))
            for seen in unseen:
                windows = unseen_windows(windows, text.length, seen, part.source != SELF)
            found = 0
            for found, window in enumerate(islice(windows, count), 1):
                job.report(sum(counts[:number]) + found, text.sequences)
                yield torch.from_numpy(window.tokens.astype(np.int32))
            need = f"leaving out what is held out or scored; distill.data.sequences needs {count}"
            check_enough(part.source, found, count, text.length, need)
        yield held_out

    shape = [text.sequences + text.held_out, text.length]
    write_file([Entry("tokens", "I32", shape, rows)], job.folder / TOKENS)
    return {"text": text_name(text), "windows": shape[0], "length": text.length}


def generated(
    job: JobIO, tokenizer: Any, text: Text, samples: range, seed: int
) -> Iterator[Window]:
    opening = np.array(opening_tokens(tokenizer), np.int32)
    start, length = start_token(tokenizer), text.length - len(opening)
    for tokens in generate_windows(job.model(), start, samples, length, seed, job.report):
        yield Window(np.concatenate([opening, tokens]), opening=len(opening))


def generated_in_rounds(
    job: JobIO, tokenizer: Any, text: Text, count: int, seed: int
) -> Iterator[Window]:
    for first in range(0, GENERATION_ROUNDS * count, count):
        yield from generated(job, tokenizer, text, range(first, first + count), seed)


def shuffled(windows: list[Window], seed: int) -> list[Window]:
    return [windows[index] for index in np.random.default_rng(seed).permutation(len(windows))]


def check_enough(source: str, found: int, wanted: int, length: int, need: str) -> None:
    if found < wanted:
        raise GsqflowError(
            f"Too little text: {source} gives {found} windows of {length} tokens, {need}."
        )
