"""Make the calibration windows, or the evaluation windows that share no text with them."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from gsqflow.config.schema import SELF, Text
from gsqflow.data.text import read_pieces
from gsqflow.data.windows import cut_windows, sample_windows, unseen_windows
from gsqflow.errors import GsqflowError
from gsqflow.models.generation import generate_windows
from gsqflow.models.tokenizer import load_tokenizer, start_token
from gsqflow.runner.context import Context, Figures
from gsqflow.seeds import derive_seed
from gsqflow.tensor_files import TOKENS

GENERATION_ROUNDS = 4  # further rounds replace windows that repeat calibration text


def run(job: Context) -> Figures:
    seed = derive_seed(job.config.seed, "tokenize", job.settings["split"])
    text: Text
    if job.settings["split"] == "calibration":
        text = data = job.config.data
        count, purpose = data.sequences + data.held_out, "data.sequences and data.held_out need"
        windows = sample_windows(source_windows(job, text, count, seed, 1), count, seed)
    else:
        text, count = job.config.eval, job.config.eval.windows
        purpose = "leaving out what calibration uses; eval.windows needs"
        seen = job.load("calibration", TOKENS)["tokens"].cpu().numpy()
        candidates = source_windows(job, text, count, seed, GENERATION_ROUNDS)
        unseen = unseen_windows(candidates, text.length, seen, consecutive=text.kind != SELF)
        windows = list(islice(unseen, count))
    if len(windows) < count:
        raise GsqflowError(
            f"Too little text: {text.source} gives {len(windows)} windows of {text.length} "
            f"tokens, {purpose} {count}."
        )
    job.save(TOKENS, {"tokens": torch.from_numpy(np.stack(windows).astype(np.int32))})
    return {"text": text.name, "windows": count, "length": text.length}


def source_windows(
    job: Context, text: Text, count: int, seed: int, rounds: int
) -> Iterator[np.ndarray]:
    tokenizer = load_tokenizer(job.spec.model.folder)
    if text.kind != SELF:
        pieces = read_pieces(job.spec.text_path(text.source), text.text_field)
        yield from cut_windows(pieces, tokenizer, text.length)
        return
    model, start = job.model(), start_token(tokenizer)
    for first in range(0, rounds * count, count):
        samples = range(first, first + count)
        yield from generate_windows(model, start, samples, text.length, seed, job.report)
