"""A converter's file without the layers' matrices, which are the model's own and most of its size.

Each keeps its first row, so that the file still lists all tensors in their order and types.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.formats.lookup import FLOAT_TYPES
from gsqflow.gguf.assembly import FileTensor, GgufFile
from gsqflow.gguf.header import TensorPlace
from gsqflow.gguf.places import Placed, Places
from gsqflow.models.block_model import BlockModel


def trimmed(path: Path, places: Places) -> GgufFile:
    file = GgufFile.open(path)
    tensors = dict(file.tensors)
    for name, placed in places.tensors.items():
        place, weight = tensors[name], places.weights[placed.pieces[0].weight]
        assert isinstance(place, TensorPlace)
        if weight.layer is not None and not weight.is_norm and place.type_number in FLOAT_TYPES:
            tensors[name] = replace(
                place, shape=[1, place.shape[-1]], size=place.size // place.rows
            )
    return replace(file, tensors=tensors)


def filled(file: GgufFile, places: Places, model: BlockModel) -> GgufFile:
    """Return a base file with whatever was trimmed off it, to be read from the model."""
    tensors = dict(file.tensors)
    for name, placed in places.tensors.items():
        if (stored := tensors[name]).size != placed.size:
            read = partial(_data, placed, FLOAT_TYPES[stored.type_number], places, model)
            tensors[name] = FileTensor(stored.type_number, placed.shape, placed.size, read)
    return replace(file, tensors=tensors)


def _data(placed: Placed, dtype: torch.dtype, places: Places, model: BlockModel) -> Iterator[bytes]:
    @lru_cache(maxsize=3)  # a tensor may have the rows of several matrices in turn
    def matrix(name: str) -> Tensor:
        layer = places.weights[name].layer
        assert layer is not None
        if not (experts := model.experts(layer)) or not name.startswith(f"{experts.name}."):
            return model.checkpoint.read(model.source_keys[name])
        number = int(name.removeprefix(f"{experts.name}.").partition(".")[0])
        linear = name.removeprefix(model.prefix(layer)).removesuffix(".weight")
        return experts.read_linears(range(number, number + 1))[linear]

    for piece in placed.pieces:
        rows = matrix(piece.weight)[piece.rows][:, placed.columns or slice(None)]
        yield rows.to("cpu", dtype).contiguous().view(torch.uint8).numpy().tobytes()
