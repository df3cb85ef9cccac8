"""A GGUF file's tensors, under the names and in the row order of transformers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.formats.lookup import dequantize_gguf, gguf_format
from gsqflow.formats.table import TYPE_NAMES
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.gguf.assembly import FileTensor
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.names import gguf_name, row_order
from gsqflow.gguf.places import Piece, Placed, Places
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU, Checkpoint

HALF_TYPES = {1: torch.float16, 30: torch.bfloat16}
WEIGHTS_AT_ONCE = 1 << 21  # larger tensors come straight from the system, which is slow
LEAST_COSINE = 0.7  # between a matrix and its quantization; even one bit a weight keeps 0.8


def stored_rows(place: TensorPlace, rows: range | None = None) -> Tensor:
    """Return `[rows, bytes]` of a tensor, by default all."""
    rows = rows or range(place.rows)
    data = torch.empty(len(rows), place.size // place.rows, dtype=torch.uint8)
    with place.path.open("rb") as file:
        file.seek(place.start + rows.start * data.shape[1])
        file.readinto(data.view(-1).numpy().data)
    return data


def values_of(place: TensorPlace, rows: range | None = None) -> Tensor:
    """Return some rows of a tensor in float32, by default all."""
    try:
        return dequantize_gguf(stored_rows(place, rows), place.type_number)
    except NotImplementedError as error:
        raise GsqflowError(f"{place.path} holds a tensor of a type that can't be read.") from error


def compared_as(place: TensorPlace) -> torch.dtype:
    """Return the type to which the model's weights are rounded, to be held against a tensor's."""
    return HALF_TYPES.get(place.type_number, torch.float32)


def in_shape(place: TensorPlace | None, shape: list[int]) -> TensorPlace | None:
    """Return a tensor if it has this shape. llama-quantize drops the leading sides of length 1."""
    if place is None or [1] * (len(shape) - len(place.shape)) + place.shape != shape:
        return None
    return replace(place, shape=shape)


def portions(rows: int, width: int) -> list[range]:
    size = max(1, WEIGHTS_AT_ONCE // width)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


def placed_by_name(
    model: BlockModel, tensors: Mapping[str, TensorPlace | FileTensor]
) -> dict[str, Placed]:
    """Say which parameter each tensor holds, for a family whose names are known here."""
    placed = {}
    for parameter in model.model.state_dict():
        if tensor := tensors.get(name := gguf_name(parameter)):
            order = row_order(model.config.model_type, name, tensor.shape[0], model.config.head_dim)
            piece = Piece(weight=parameter, count=tensor.shape[0], order=order)
            placed[name] = Placed(shape=tensor.shape, size=tensor.size, pieces=[piece])
    return placed


class _StoredPiece(NamedTuple):
    tensor: TensorPlace
    rows: range  # of that tensor
    placed: Placed
    piece: Piece


class GgufCheckpoint(Checkpoint):
    """The weights that a GGUF file holds, in any types, by their names in the model."""

    def __init__(self, path: Path, original: BlockModel, places: Places | None = None) -> None:
        """A file with a converter's tensors needs `places`. Any other is read by their names."""
        super().__init__([])
        self.path, self.original, self.places = path, original, places
        stored = read_header(path).tensors
        self._pieces: dict[str, list[_StoredPiece]] = defaultdict(list)
        self._shapes: dict[str, list[int]] = {}
        placements = places.tensors if places else placed_by_name(original, stored)
        for name, placed in placements.items():
            if not (tensor := in_shape(stored.get(name), placed.shape)):
                raise GsqflowError(f"{path} lacks the base file's {name}, in its shape.")
            start = 0
            for piece in placed.pieces:
                shape = places.weights[piece.weight].shape if places else placed.shape
                # A norm in groups is stored with a row for each.
                count = tensor.rows if len(shape) == 1 else piece.count
                rows = range(start, start := start + count)
                self._pieces[piece.weight].append(_StoredPiece(tensor, rows, placed, piece))
                self._shapes[piece.weight] = shape
        self.keys = sorted(self._pieces)

    def shape(self, key: str) -> list[int]:
        return self._shapes[key]

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        first, *others = self._pieces[key]
        if not others and not first.piece.order:  # with no second copy, since a table is large
            if rows and rows.stop <= first.piece.count and len(self.shape(key)) == 2:
                first = first._replace(rows=first.rows[rows.start : rows.stop])
                return self._values(first).to(device)
            if not rows and first.piece.count == self.shape(key)[0]:
                return self._values(first).to(device)
        weight = torch.empty(self.shape(key))
        if self.held_rows(key) != slice(None):
            weight[first.piece.count :] = self.cut_rows(key)
        for stored in self._pieces[key]:
            weight[stored.piece.rows] = self._values(stored)
        return (weight[rows.start : rows.stop] if rows else weight).to(device)

    def read_quantized(self, key: str, device: torch.device) -> QuantizedWeight:
        """Return the codes and scales of a matrix that is one whole tensor of the file."""
        (stored,) = self._pieces[key]
        data = stored_rows(stored.tensor)
        if stored.piece.order:
            data = data[torch.tensor(stored.piece.order).argsort()]
        return gguf_format(TYPE_NAMES[stored.tensor.type_number]).decode(data).to(device)

    def tensors_of(self, key: str) -> list[TensorPlace]:
        """Return the file's tensors that hold some of a weight."""
        return [stored.tensor for stored in self._pieces[key]]

    def held_rows(self, key: str) -> slice | list[int]:
        """Return the rows of a weight that the file has, since a converter may cut a table."""
        pieces = (stored.piece for stored in self._pieces[key])
        rows = {row for piece in pieces for row in piece.order or range(piece.count)}
        return slice(None) if len(rows) == self.shape(key)[0] else sorted(rows)

    def cut_rows(self, key: str) -> Tensor:
        """Return the last rows of a table, which the file lacks, as the model has them."""
        rows = range(self._pieces[key][0].piece.count, self.shape(key)[0])
        return self.original.read_rows(self.original.table_key(key), rows).cpu()

    def _values(self, stored: _StoredPiece) -> Tensor:
        tensor, rows, placed, piece = stored
        values = values_of(tensor, rows).view(-1, *self.shape(piece.weight)[1:])
        if placed.columns:
            values = values[:, torch.tensor(placed.columns).argsort()]
        return values - placed.offset if placed.offset else values


def check_same_model(file: GgufCheckpoint, model: BlockModel) -> None:
    if fault := other_weights(file, model, LEAST_COSINE):
        raise GsqflowError(f"init.gguf: {file.path} is of another model: {fault}.")


def other_weights(file: GgufCheckpoint, model: BlockModel, least_cosine: float) -> str | None:
    """Name a weight that the file lacks or has otherwise. It tries one of each kind and type."""
    tried, in_file = set(), set(file.keys)
    for key, stored in model.source_keys.items():
        is_optional = file.places or (key == model.table_names[1] and model.is_tied)
        if key not in in_file and is_optional:
            continue
        if key not in in_file or file.shape(key) != model.checkpoint.shape(stored):
            return f"it lacks the model's {key}, in its shape"
        kind = file.tensors_of(key)[0].type_number, re.sub(r"\d+", "", key)
        if kind not in tried and len(file.shape(key)) > 1:
            tried.add(kind)
            pair = file.read(key).flatten(), model.checkpoint.read(stored).float().flatten()
            if torch.cosine_similarity(*pair, dim=0) < least_cosine:
                return f"{key} differs"
    return None
