"""Make the windows or the examples to train on, and set some aside."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch

from gsqflow.config.text import Source
from gsqflow.errors import GsqflowError
from gsqflow.export.writer import Entry, write_file
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.train.examples import Example, read_examples, write_examples
from gsqflow.methods.train.graphs import graph_examples
from gsqflow.methods.train.rows import Encoder
from gsqflow.methods.train.splits import fitting, labelled_windows, split_examples
from gsqflow.models.reasoning import Reasoning
from gsqflow.models.shape import read_shape
from gsqflow.models.tokenizer import check_embedded
from gsqflow.pipeline.result_files import EXAMPLES, TOKENS
from gsqflow.pipeline.stages.train import TrainDataSettings
from gsqflow.seeds import derive_seed
from gsqflow.text.corpus import Corpus
from gsqflow.text.splits import apportion

logger = logging.getLogger("gsqflow.train")


def run(settings: TrainDataSettings, io: JobIO) -> Metrics:
    seed, tokenizer = derive_seed(settings.seed, "train", "data"), io.tokenizer()
    return (write_splits if settings.test else write_windows)(settings, io, tokenizer, seed)


def write_splits(settings: TrainDataSettings, io: JobIO, tokenizer: Any, seed: int) -> Metrics:
    assert settings.test
    counts = settings.sequences, settings.held_out, settings.test
    found: Iterator[Example]
    if settings.graphs:
        found = islice(graph_examples(settings.graphs, seed), sum(counts))
    else:
        (source,) = io.sources.texts["training"]
        found = chain.from_iterable(map(read_examples, io.sources.text_files[source]))
    examples = fitting(found, Encoder(tokenizer, Reasoning()), settings.length, embedding_rows(io))
    splits = vars(split_examples(examples, *counts, seed))
    for split, name in EXAMPLES.items():
        write_examples(io.folder / name, splits[split])
    return {split: len(own) for split, own in splits.items()}


def write_windows(settings: TrainDataSettings, io: JobIO, tokenizer: Any, seed: int) -> Metrics:
    """Each source's first windows are held out. The rest go through a file, as they may be many."""
    weights, held_out, count = [part.weight for part in settings.parts], [], 0
    shares = (apportion(each, weights) for each in (settings.held_out, settings.sequences))
    parts = zip(settings.parts, io.sources.texts["training"], *shares, strict=True)
    with TemporaryFile(dir=io.folder) as file:
        for number, (part, name, unseen, most) in enumerate(parts):
            source = Source(**part.model_dump(exclude={"files"}) | {"source": name})
            paths, workdir = io.sources.text_files[name], io.sources.workdir
            corpus = Corpus(source, paths, workdir, tokenizer, settings.length, aligned=True)
            windows = labelled_windows(corpus.streamed(derive_seed(seed, number)))
            found = 0
            for found, window in enumerate(islice(windows, unseen + most), 1):
                check_embedded(tokenizer, [window.max()], embedding_rows(io), name)
                if found <= unseen:
                    held_out.append(torch.from_numpy(window.astype(np.int32)))
                else:
                    file.write(window.astype(np.int32).tobytes())
                    io.report(count := count + 1, settings.sequences)
            check_enough(name, found, unseen, most, settings.length)
        file.flush()
        shape = (2, settings.length)
        stored = np.memmap(file, np.int32, "c", shape=(count, *shape))
        entries = [
            Entry("training", "I32", [count, *shape], lambda: map(torch.from_numpy, stored)),
            Entry("held_out", "I32", [len(held_out), *shape], lambda: held_out),
        ]
        write_file(entries, io.folder / TOKENS)
    return {"training": count, "held_out": len(held_out)}


def embedding_rows(io: JobIO) -> int:
    return read_shape(io.sources.model).vocabulary  # before any latent tokens are added


def check_enough(name: str, found: int, held_out: int, most: int, length: int) -> None:
    if found < held_out + bool(most):
        raise GsqflowError(
            f"Too little text: {name} gives {found} windows of {length} tokens, and "
            f"train.data.held_out takes {held_out}. Lower that or train.data.length."
        )
    if found < held_out + most:
        logger.warning(
            "%s gives %d of the %d windows that were asked for, so training repeats them.",
            *(name, found - held_out, most),
        )
