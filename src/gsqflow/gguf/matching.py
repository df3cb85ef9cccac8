"""Finding the model's weights in a converter's GGUF file by their contents, whatever the family.

A converter renames tensors, reorders their rows, and stacks or splits them, but it seldom changes
a row. So each row is looked up by its hash.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from hashlib import sha256
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.config.schema import HEAD, TABLES
from gsqflow.errors import GsqflowError
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.checkpoint import values_of
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.names import TABLE_NAMES
from gsqflow.gguf.places import Piece, Placed, Places, Weight
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel

HALF_TYPES = {1: torch.float16, 30: torch.bfloat16}
WEIGHTS_AT_ONCE = 1 << 24
NORM_OFFSETS = (0.0, 1.0)  # some models multiply by one plus their gains, and llama.cpp doesn't

Row = tuple[str, int]  # a weight's name, and the number of one of its rows
# Yields the matrices' names with their rows, of which a long one may come in several portions.
Matrices = Callable[[], Iterator[tuple[str, Tensor]]]


def find_places(model: BlockModel, base: Path, report: Callable[[int, int], None]) -> Places:
    by_layer: dict[str, dict[str, TensorPlace]] = defaultdict(dict)
    for name, place in read_header(base).tensors.items():
        by_layer[name.split(".")[1] if name.startswith("blk.") else ""][name] = place

    weights: dict[str, Weight] = {}
    tensors: dict[str, Placed] = {}
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            in_block, stored = _block_weights(model, block), by_layer[str(layer)]
            placed = _find_matrices(partial(_block_matrices, model, block), in_block, stored)
            if not placed and not layer:
                raise GsqflowError(
                    f"{base} holds none of the matrices of the model's first layer. gguf.base must "
                    "be the 16-bit file that llama.cpp's converter makes of this very model."
                )
            placed |= _find_reordered(model.prefix(layer), block, placed, stored)
            placed |= _find_norms(model.prefix(layer), block, stored)
        weights, tensors = weights | in_block, tensors | placed
        report(layer + 1, len(model.blocks))

    tables = _table_weights(model)
    # The embedding goes first, should an untied head have the same rows.
    stored = {name: by_layer[""][name] for name in TABLE_NAMES.values() if name in by_layer[""]}
    tensors |= _find_matrices(partial(_table_matrices, model, tables), tables, stored)
    size = GgufFile.open(base).normalized().with_file_type(0).size
    return Places(file_bytes=size, weights=weights | tables, tensors=tensors)


def _block_weights(model: BlockModel, block: Block) -> dict[str, Weight]:
    prefix, weight = model.prefix(block.layer), partial(Weight, layer=block.layer)
    weights = {f"{n}.weight": weight(module=n, shape=[*w.shape]) for n, w in block.weights.items()}
    for name, gains in block.norms.items():
        weights[name] = weight(module=name.removesuffix(".weight"), shape=[*gains.shape])
    if experts := block.experts:
        for name, shape in experts.linear_shapes.items():
            weights[f"{name}.weight"] = weight(module=experts.local_name, shape=shape)
    return {prefix + name: entry for name, entry in weights.items()}


def _block_matrices(model: BlockModel, block: Block) -> Iterator[tuple[str, Tensor]]:
    prefix, experts = model.prefix(block.layer), block.experts
    yield from ((f"{prefix}{name}.weight", matrix) for name, matrix in block.weights.items())
    for numbers in experts.slices if experts else ():
        assert experts
        for name, matrix in experts.read_linears(numbers).items():
            yield f"{prefix}{name}.weight", matrix


def _table_weights(model: BlockModel) -> dict[str, Weight]:
    """Describe the tables. A tied one counts as the head, under the embedding's name."""
    modules = (HEAD,) if model.is_tied else TABLES
    return {
        name: Weight(layer=None, module=module, shape=[*model.model.get_parameter(name).shape])
        for name, module in zip(model.table_names, modules, strict=False)
    }


def _table_matrices(
    model: BlockModel, tables: Mapping[str, Weight]
) -> Iterator[tuple[str, Tensor]]:
    for name, table in tables.items():
        for rows in _portions(*table.shape):
            yield name, model.read_rows(model.table_key(name), rows)


def _find_matrices(
    matrices: Matrices, weights: Mapping[str, Weight], stored: Mapping[str, TensorPlace]
) -> dict[str, Placed]:
    widths = {weight.shape[1] for weight in weights.values() if not weight.is_norm}
    fitting = {n: p for n, p in stored.items() if len(p.shape) > 1 and p.shape[-1] in widths}
    matched: dict[str, list[Row]] = {}
    # Rows are compared in the file's own type. Most files have only routers in any but 16 bits.
    for dtype in (*HALF_TYPES.values(), torch.float32):
        of_type = {name: place for name, place in fitting.items() if _compared_as(place) == dtype}
        if not of_type or not _incomplete(matched, weights):
            continue
        index = _RowIndex(matrices(), dtype)
        for name, place in of_type.items():
            if rows := index.take(_stored_hashes(place)):
                matched[name] = rows
    # Half of a matrix is of no use, and nor is a tensor that has such a half in it.
    while spoilt := _holding(matched, _incomplete(matched, weights)):
        matched = {name: rows for name, rows in matched.items() if name not in spoilt}
    return {name: _placed(stored[name], _pieces(rows)) for name, rows in matched.items()}


class _RowIndex:
    def __init__(self, matrices: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
        self._hashes: dict[str, list[bytes]] = defaultdict(list)
        for name, rows in matrices:
            self._hashes[name] += _hashes(rows, dtype)
        self._rows: dict[bytes, list[Row]] = defaultdict(list)
        for name, hashes in self._hashes.items():
            for number, digest in enumerate(hashes):
                self._rows[digest].append((name, number))
        self._taken: set[Row] = set()

    def take(self, hashes: list[bytes]) -> list[Row]:
        """Return the model's row for each of a tensor's, or none if any is foreign."""
        if not all(digest in self._rows for digest in hashes):
            return []
        certain = {self._rows[known][0][0] for known in hashes if len(self._rows[known]) == 1}
        rows: list[Row] = []
        for digest in hashes:
            rows.append(self._likeliest(digest, rows[-1] if rows else None, certain))
            self._taken.add(rows[-1])
        return rows

    def _likeliest(self, digest: bytes, previous: Row | None, certain: set[str]) -> Row:
        """Of equal rows, as of zeros, take the next in turn, or one of a matrix that is here."""
        if previous:
            name, number = following = previous[0], previous[1] + 1
            if self._hashes[name][number : number + 1] == [digest] and following not in self._taken:
                return following
        return min(self._rows[digest], key=lambda row: (row in self._taken, row[0] not in certain))


def _incomplete(matched: Mapping[str, list[Row]], weights: Mapping[str, Weight]) -> set[str]:
    """Return the matrices that lack rows. A converter may cut a table's rows of unused tokens."""
    seen: dict[str, set[int]] = defaultdict(set)
    for rows in matched.values():
        for name, number in rows:
            seen[name].add(number)
    return {
        name
        for name, weight in weights.items()
        if not weight.is_norm and len(seen[name]) < (1 if weight.layer is None else weight.shape[0])
    }


def _holding(matched: Mapping[str, list[Row]], weights: set[str]) -> set[str]:
    return {name for name, rows in matched.items() if any(row[0] in weights for row in rows)}


def _find_reordered(
    prefix: str, block: Block, matched: Mapping[str, Placed], stored: Mapping[str, TensorPlace]
) -> dict[str, Placed]:
    """Look for the other linears by their columns, which a converter reorders with the heads."""
    placed, reordered = {piece.weight for tensor in matched.values() for piece in tensor.pieces}, {}
    for linear, matrix in block.weights.items():
        if (weight := f"{prefix}{linear}.weight") in placed:
            continue
        for name, place in stored.items():
            if name in matched or name in reordered or place.shape != [*matrix.shape]:
                continue
            dtype = _compared_as(place)
            theirs = _hashes(values_of(place).T, dtype)
            columns = [number for _, number in _RowIndex([("", matrix.T)], dtype).take(theirs)]
            if len(set(columns)) == matrix.shape[1]:
                reordered[name] = _placed(place, [Piece(weight=weight, count=len(matrix))])
                reordered[name].columns = columns
                break
    return reordered


def _find_norms(prefix: str, block: Block, stored: Mapping[str, TensorPlace]) -> dict[str, Placed]:
    """Match norms by their gains. Equal ones can't be told apart, and so count as missing."""
    sizes = {len(gains) for gains in block.norms.values()}
    vectors = {
        name: values_of(place).flatten()
        for name, place in stored.items()
        if math.prod(place.shape) in sizes  # a norm in groups has a row for each
    }
    pairs = [
        (norm, name, offset)
        for norm, gains in block.norms.items()
        for name, values in vectors.items()
        for offset in NORM_OFFSETS
        if torch.equal(values, gains.cpu() + offset)
    ]
    placed = {}
    for norm, name, offset in pairs:
        if sum(norm == other[0] or name == other[1] for other in pairs) == 1:
            piece = Piece(weight=prefix + norm, count=len(vectors[name]))
            placed[name] = _placed(stored[name], [piece])
            placed[name].offset = offset
    return placed


def _placed(place: TensorPlace, pieces: list[Piece]) -> Placed:
    return Placed(shape=place.shape, size=place.size, pieces=pieces)


def _pieces(rows: list[Row]) -> list[Piece]:
    pieces = []
    for weight, run in groupby(rows, key=lambda row: row[0]):
        order = [number for _, number in run]
        is_plain = order == [*range(len(order))]
        pieces.append(Piece(weight=weight, count=len(order), order=None if is_plain else order))
    return pieces


def _compared_as(place: TensorPlace) -> torch.dtype:
    return HALF_TYPES.get(place.type_number, torch.float32)


def _stored_hashes(place: TensorPlace) -> list[bytes]:
    portions, dtype = _portions(place.rows, place.shape[-1]), _compared_as(place)
    return [digest for rows in portions for digest in _hashes(values_of(place, rows), dtype)]


def _hashes(rows: Tensor, dtype: torch.dtype) -> list[bytes]:
    values = rows.detach().to("cpu", dtype).contiguous() + 0  # which makes -0 a plain 0
    return [sha256(row).digest() for row in values.view(torch.uint8).numpy()]


def _portions(rows: int, width: int) -> list[range]:
    size = max(1, WEIGHTS_AT_ONCE // width)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]
