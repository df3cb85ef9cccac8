"""Scoring a GGUF file of any tool as `evaluate` scores ours.

A quantized file can't be matched to the model by its contents. It has the names and the layout of
the converter's file, though, so the places that `match` found in that one hold for it too.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from gsqflow.evaluation.scoring import score
from gsqflow.formats.table import TYPE_NAMES
from gsqflow.gguf.carried import FROM_CONFIG
from gsqflow.gguf.checkpoint import in_shape, portions, values_of
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.stage_io.inputs import Input
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.other_files import is_rewritten, opened_file

HALF_ROUNDING = 2**-7  # how far bf16 and f16 may be apart


def score_file(
    path: Path, io: JobIO, report: Callable[[int, int], None], texts: Sequence[str] = ()
) -> Metrics:
    """Score a file on the job's `tokens`, and on its further `texts`, which have these names."""
    original, parts = io.model(), read_header(path).parts
    with opened_file(path, io, original) as file:

        def on(text: Input) -> Metrics:
            return score(file, original, text.tokens(), report, scored=text.scored())

        scores = {"bytes": sum(part.stat().st_size for part in parts)} | on(io.inputs["tokens"])
        if texts:
            scores["texts"] = dict(zip(texts, map(on, io.several("texts")), strict=True))
    is_whole = is_rewritten(path, original)
    return scores | {"unscored": [] if is_whole else _unscored(path, len(original.blocks), io)}


def _unscored(path: Path, layers: int, io: JobIO) -> list[str]:
    """Return the tensors that aren't the base file's, and have no place among the model's."""
    if not io.places:
        return []
    base = read_header(io.base_gguf()).tensors

    def counts(name: str) -> bool:
        """Layers beyond the model's own predict further tokens, and change no score."""
        layer = re.match(r"blk\.(\d+)\.", name)
        return int(layer[1]) < layers if layer else not name.startswith(FROM_CONFIG)

    return [
        name
        for name, place in read_header(path).tensors.items()
        if name not in io.places.tensors and counts(name) and not _is_same(place, base.get(name))
    ]


def _is_same(theirs: TensorPlace, base: TensorPlace | None) -> bool:
    if base is None or not (place := in_shape(theirs, base.shape)):
        return False
    if place.type_number != base.type_number and place.type_number in TYPE_NAMES:
        return False
    return all(
        torch.allclose(values_of(place, rows), values_of(base, rows), HALF_ROUNDING, atol=1e-6)
        for rows in portions(place.rows, place.shape[-1])
    )
