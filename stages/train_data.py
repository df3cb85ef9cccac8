"""Make the windows or the examples to train on, and set some aside."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch

from gsqflow.config.text import Text
from gsqflow.errors import GsqflowError
from gsqflow.export.writer import Entry, write_file
from gsqflow.log import logger
from gsqflow.methods.train.examples import Example, read_examples, write_examples
from gsqflow.methods.train.graphs import graph_examples
from gsqflow.methods.train.rows import Encoder, Row
from gsqflow.methods.train.splits import (
    MOST_SET_ASIDE,
    fitting,
    held_out_count,
    split_examples,
    text_rows,
)
from gsqflow.models.reasoning import Reasoning
from gsqflow.models.shape import read_shape
from gsqflow.models.sources.tokenizer import check_embedded
from gsqflow.planning.graph.result_files import EXAMPLES, TOKENS
from gsqflow.planning.graph.train import TrainDataSettings
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.splitter import Splitter, stacked
from gsqflow.text.corpus import Corpus
from gsqflow.text.documents import Passage
from gsqflow.text.splits import apportion, documents_of

MOST_TOO_LONG = 0.05  # the share of rows that the default length may cut or leave out


def run(settings: TrainDataSettings, io: JobIO) -> Metrics:
    seed, tokenizer = derive_seed(settings.seed, "train", "data"), io.tokenizer()
    metrics = (write_splits if settings.test else write_rows)(settings, io, tokenizer, seed)
    try_later_texts(io, tokenizer, settings.seed)
    return metrics


def try_later_texts(io: JobIO, tokenizer: Any, seed: int) -> None:
    """Draw the windows that `tokenize` will, so that a text's faults show before the training."""
    latents = io.sources.shape.latents
    # The latents' own tokens don't exist yet, and only their number matters here.
    examples = io.folder, Reasoning(latents=latents, tokens=(0, 0, 0) if latents else None)

    def splitter(split: str) -> Splitter:
        text = Text(source=io.sources.texts[split], length=io.sources.splits[split].length)
        return Splitter(split, text, io.sources, tokenizer, seed, None, examples)

    counts = {split: text.model_dump() for split, text in io.sources.splits.items()}
    data, distilled = counts.pop("calibration"), counts.pop("distillation", None)
    training, held_out = splitter("calibration").calibration(data["sequences"], data["held_out"])
    seen, used = stacked(training + held_out, data["length"]), documents_of(training + held_out)
    others = [stacked(held_out, data["length"])]
    for split, scored in counts.items():
        windows = splitter(split).evaluation(scored["windows"], seen, used)
        others.append(stacked(windows, scored["length"]))
    if distilled:
        sequences, own = distilled["sequences"], io.sources.distill_held_out
        deque(splitter("distillation").distillation(sequences, own, others), maxlen=0)


def write_splits(settings: TrainDataSettings, io: JobIO, tokenizer: Any, seed: int) -> Metrics:
    assert settings.test
    counts = settings.sequences, settings.held_out, settings.test
    candidates: Iterator[Example]
    if settings.graphs:
        candidates = islice(graph_examples(settings.graphs, seed), sum(counts))
    else:
        (part,) = io.sources.texts["training"]
        paths = io.sources.text_files[part.source]
        candidates = chain.from_iterable(read_examples(path, warn=True) for path in paths)
    encoder = Encoder(tokenizer, Reasoning())
    examples, total = fitting(candidates, encoder, settings.length, embedding_rows(io))
    lost = total - len(examples)
    too_long = f"{lost:,} of {total:,} examples have more than {settings.length} tokens"
    if total and not examples:
        raise GsqflowError(f"{too_long}. Raise train.data.length.")
    check_lost(lost, total, f"{too_long}, and are left out.", io)
    splits = split_examples(examples, *counts, seed)
    for split, name in EXAMPLES.items():
        write_examples(io.folder / name, splits[split])
    return {split: len(splits[split]) for split in splits}


def write_rows(settings: TrainDataSettings, io: JobIO, tokenizer: Any, seed: int) -> Metrics:
    """Hold out each source's first rows, and write the rest through a file, as they are many."""
    weights, count = [part.weight for part in settings.parts], 0
    held_out: list[torch.Tensor] = []
    shares = (apportion(each, weights) for each in (settings.held_out, settings.sequences))
    parts = zip(io.sources.texts["training"], *shares, strict=True)
    with TemporaryFile(dir=io.folder) as file:
        for number, (part, set_aside, most) in enumerate(parts):
            paths, workdir = io.sources.text_files[part.source], io.sources.workdir
            corpus = Corpus(part, paths, workdir, tokenizer, settings.length, learns_marks=True)
            name = part.source
            passages = corpus.passages("calibration", derive_seed(seed, number))
            rows = stored_rows(passages, name, io, tokenizer, settings.length, set_aside + most)
            # Only a look ahead shows whether the source is too short to spare all of these.
            first = list(islice(rows, round(set_aside / MOST_SET_ASIDE)))
            if len(first) < set_aside + most:
                set_aside = held_out_count(len(first), set_aside)
            held_out += map(torch.from_numpy, first[:set_aside])
            before = count
            for row in chain(first[set_aside:], rows):
                file.write(row.tobytes())
                io.report(count := count + 1, settings.sequences)
            check_enough(name, count - before, most, settings.length)
        file.flush()
        shape = (2, settings.length)
        stored = np.memmap(file, np.int32, "c", shape=(count, *shape))
        entries = [
            Entry("training", "I32", [count, *shape], lambda: map(torch.from_numpy, stored)),
            Entry("held_out", "I32", [len(held_out), *shape], lambda: held_out),
        ]
        write_file(entries, io.folder / TOKENS)
    return {"training": count, "held_out": len(held_out)}


def stored_rows(
    passages: Iterator[Passage], name: str, io: JobIO, tokenizer: Any, length: int, most: int
) -> Iterator[np.ndarray]:
    """Yield up to `most` rows that have something to learn from, as tokens and labels."""
    count, too_long, total, vocabulary = 0, 0, 0, embedding_rows(io)
    for whole in text_rows(passages, tokenizer, length):
        too_long, total = too_long + (len(whole.tokens) > length), total + 1
        if (row := Row(whole.tokens[:length], whole.labels[:length])).labelled:
            check_embedded(tokenizer, row.tokens, vocabulary, name)
            yield row.padded(length)
            if (count := count + 1) >= most:
                break
    cut = f"{name}: {too_long:,} conversations have more than {length} tokens, out of {total:,}"
    check_lost(too_long, total, f"{cut}, and their ends aren't learnt.", io)


def check_lost(lost: int, total: int, said: str, io: JobIO) -> None:
    """Refuse to lose much of the data to a length that the user didn't choose."""
    if lost > MOST_TOO_LONG * total and not io.sources.states_train_length:
        raise GsqflowError(f"{said} Raise train.data.length, or state it to accept that.")
    if lost:
        logger.warning("%s train.data.length sets that limit.", said)


def embedding_rows(io: JobIO) -> int:
    return read_shape(io.sources.model).vocabulary  # before any latent tokens are added


def check_enough(name: str, count: int, most: int, length: int) -> None:
    if most and not count:
        raise GsqflowError(
            f"Too little text: {name} must give at least two windows of {length} tokens, or two "
            "conversations whose answers begin within as many. train.data.length sets that number."
        )
    if count < most:
        logger.warning(
            "%s gives %d of the %d windows or conversations that were asked for, so training "
            "repeats them.",
            *(name, count, most),
        )
