"""model.gguf as a converter's file with our weights in it, and reading such a file back."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.config.recipe import Quant
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.errors import GsqflowError
from gsqflow.export.gguf_model import GgufTensors, commonest_file_type
from gsqflow.export.layers import PackedLayer, with_layers
from gsqflow.formats.table import TYPES
from gsqflow.gguf.assembly import FileTensor, copied, with_file_type, write_file
from gsqflow.gguf.checkpoint import InFile, stored_rows, values_of
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.places import Piece, Placed, Places
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU, Checkpoint, Overlay

FLOAT32 = 0  # GGUF's number for the type of its norms


def write_over_base(base: Path, places: Places, tensors: GgufTensors, path: Path) -> None:
    """Whatever isn't among our `tensors` is copied, and so is all metadata but the file's type."""
    header, written = read_header(base), []
    encoded = lru_cache(maxsize=3)(tensors.encoded)  # a tensor may have the rows of several in turn
    for name, place in header.tensors.items():
        placed = places.tensors.get(name)
        if placed is None or not any(each.weight in tensors.packed for each in placed.pieces):
            written.append(copied(name, place))
        elif places.is_norm(placed):
            written.append(_norm(name, placed, tensors))
        else:
            written.append(_quantized(name, placed, tensors, encoded))
    file_type = commonest_file_type(tensors.types.values())
    usual = header.values.get("general.file_type", 0)
    write_file(path, with_file_type(header.entries, file_type or usual), written)


def _norm(name: str, placed: Placed, tensors: GgufTensors) -> FileTensor:
    data = (tensors.read(placed.pieces[0].weight) + placed.offset).numpy().tobytes()
    return FileTensor(name, FLOAT32, placed.shape, len(data), lambda: [data])


def _quantized(
    name: str, placed: Placed, tensors: GgufTensors, encoded: Callable[[str], Tensor]
) -> FileTensor:
    names = {tensors.types.get(piece.weight) for piece in placed.pieces}
    if len(names) > 1:
        raise GsqflowError(f"{name} would have to hold several types at once.")
    kind = TYPES[str(names.pop())]

    def read() -> Iterator[bytes]:
        for piece in placed.pieces:
            blocks = encoded(piece.weight)[piece.rows].unflatten(1, (-1, kind.size))
            if placed.columns:
                blocks = blocks[
                    :, [column // kind.block for column in placed.columns[:: kind.block]]
                ]
            yield blocks.numpy().tobytes()

    return FileTensor(name, kind.number, placed.shape, kind.bytes_for(placed.weights), read)


class PlacedWeights(InFile):
    """A file that has the base's tensors, in any types."""

    def __init__(self, path: Path, places: Places, original: BlockModel) -> None:
        super().__init__([])
        self._places, self._original, stored = places, original, read_header(path).tensors
        self._pieces: dict[str, list[tuple[TensorPlace, Placed, Piece, range]]] = defaultdict(list)
        for name, placed in places.tensors.items():
            if name not in stored or stored[name].shape != placed.shape:
                raise GsqflowError(f"{path} lacks the base file's {name}, in its shape.")
            start = 0
            for piece in placed.pieces:
                count = stored[name].rows if places.is_norm(placed) else piece.count
                rows = range(start, start := start + count)
                self._pieces[piece.weight].append((stored[name], placed, piece, rows))
        self.keys = sorted(self._pieces)

    def shape(self, key: str) -> list[int]:
        return self._places.weights[key].shape

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        whole, pieces = torch.empty(self.shape(key)), self._pieces[key]
        if self.held_rows(key) != slice(None):
            whole.copy_(self._original.checkpoint.read(self._original.table_key(key)))
        for place, placed, piece, stored in pieces:
            values = values_of(place, stored_rows(place, stored)).view(-1, *whole.shape[1:])
            if placed.columns:
                values = values[:, torch.tensor(placed.columns).argsort()]
            whole[piece.rows] = values - placed.offset if placed.offset else values
        return (whole[rows.start : rows.stop] if rows else whole).to(device)

    def tensors_of(self, key: str) -> list[TensorPlace]:
        return [place for place, *_ in self._pieces[key]]

    def held_rows(self, key: str) -> slice | list[int]:
        """The converter may have cut a table."""
        pieces = (piece for _, _, piece, _ in self._pieces[key])
        rows = {row for each in pieces for row in each.order or range(each.count)}
        return slice(None) if len(rows) == self.shape(key)[0] else sorted(rows)

    def over_original(self) -> Checkpoint:
        """Return the model's weights, with the file's wherever it has them."""
        model, layers = self._original, []
        for layer in range(len(model.blocks)):
            own = (key for key in self.keys if self._places.weights[key].layer == layer)
            named = {key.removeprefix(model.prefix(layer)): (self, key) for key in own}
            missing = [each.module for each in self._places.missing if each.layer == layer]
            schemes = Schemes(layer, Quant(), Patterns(formats=dict.fromkeys(missing)))
            layers.append(PackedLayer(model, schemes, Overlay(self, self.keys, named)))
        embedding, head = model.table_names
        tables = {embedding: embedding, head: embedding if model.is_tied else head}
        added = {
            model.source_keys[name]: (self, key)
            for name, key in tables.items()
            if name in model.source_keys and key in self._pieces
        }
        return with_layers(Overlay(model.checkpoint, added, added), layers)
