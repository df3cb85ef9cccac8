"""A rewritten model's weights, which are computed from the original's as they are read.

So its folder holds only its config and its split channels, where a copy might take 200 GB.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.rewriting import Rewrite
from gsqflow.models.rewrite.roles import is_kept
from gsqflow.models.rewrite.widths import PADDED_KEY
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import CPU, TYPE_NAMES, TYPES, Checkpoint, Stored
from gsqflow.tensor_files import load_tensors

SPLITS = "split-channels.safetensors"


class RewrittenCheckpoint(Checkpoint):
    """It has the source's types, but an FP8 or integer source becomes dense."""

    def __init__(self, folder: Path, original: BlockModel) -> None:
        widths, source = read_model_config(folder)[PADDED_KEY], original.checkpoint
        self._rewrite = rewrite = Rewrite(original, widths, load_tensors(folder / SPLITS, CPU))
        stored = {}
        for key in source.keys:
            if is_kept(key, rewrite.family):
                for part in source.parts(key):
                    dtype = TYPES[source.stored[part].dtype]
                    stored[part] = _described(folder, dtype, rewrite.kept_shape(part))
            elif key in rewrite.roles or key in source.quantized:
                shape = rewrite.shape(key) if key in rewrite.roles else source.shape(key)
                stored[key] = _described(folder, source.dtype(key), shape)
            else:
                stored[key] = source.stored[key]
        super().__init__([], original.weight_type, stored=stored)

    def read_stored(self, key: str, rows: range | None = None) -> Tensor:
        rewrite, dtype = self._rewrite, TYPES[self.stored[key].dtype]
        if is_kept(key, rewrite.family):
            return rewrite.read_kept(key, rows)
        read = rewrite.read if key in rewrite.roles else rewrite.checkpoint.read
        return read(key, rows).to(dtype)


def _described(folder: Path, dtype: torch.dtype, shape: list[int]) -> Stored:
    return Stored(folder, TYPE_NAMES[dtype], shape, 0, math.prod(shape) * dtype.itemsize)
