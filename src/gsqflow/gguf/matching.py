"""Finding the model's weights in a converter's GGUF file by their contents, whatever the family.

A converter renames tensors, reorders their rows, and stacks or splits them, but it seldom changes
a row. So each row is looked up by its hash. Equal ones are told apart by the tensors' usual names.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from hashlib import sha256
from itertools import groupby
from pathlib import Path

import torch
from gguf import MODEL_ARCH_NAMES, TensorNameMap
from torch import Tensor

from gsqflow.config.schema import EMBEDDING, HEAD, PER_LAYER, TABLES
from gsqflow.errors import GsqflowError
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.carried import check_carried, finite_values, holds_first_rows
from gsqflow.gguf.checkpoint import HALF_TYPES, compared_as, portions, values_of
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.names import PER_LAYER_NAME, TABLE_NAMES, per_layer_parameter
from gsqflow.gguf.places import Piece, Placed, Places, Weight
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routed import expert_name

NORM_OFFSETS = (0.0, 1.0)  # some models multiply by one plus their gains, and llama.cpp doesn't
ADDED_IN = (torch.float32, torch.float16)  # a converter adds in the latter if the model has it

Row = tuple[str, int]  # a weight's name, and the number of one of its rows
Slot = tuple[str, int]  # a tensor's name, and which matrix of it, if it is a stack
Matrices = Callable[[], Iterator[tuple[str, Tensor]]]  # yields each with its name


@torch.no_grad()
def find_places(
    model: BlockModel, base: Path, is_converted: bool, report: Callable[[int, int], None]
) -> Places:
    """Refuse a file of another model. One that the run has converted itself can't be that."""
    header = read_header(base)
    by_layer: dict[str, dict[str, TensorPlace]] = defaultdict(dict)
    for name, place in header.tensors.items():
        by_layer[name.split(".")[1] if name.startswith("blk.") else ""][name] = place
    slots = _usual_slots(model, header.values.get("general.architecture"), header.tensors)

    weights: dict[str, Weight] = {}
    tensors: dict[str, Placed] = {}
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            in_block, stored = _block_weights(model, block), by_layer[str(layer)]
            placed = _find_matrices(partial(_block_matrices, model, block), in_block, stored, slots)
            if not placed and not layer:
                raise GsqflowError(
                    f"{base} holds none of the matrices of the model's first layer. gguf.base must "
                    "be the 16-bit file that llama.cpp's converter makes of this very model."
                )
            placed |= _find_reordered(model.prefix(layer), block, placed, stored)
            placed |= _find_norms(model.prefix(layer), block, stored, slots)
        weights, tensors = weights | in_block, tensors | placed
        report(layer + 1, len(model.blocks))

    tables = _table_weights(model)
    if not model.is_tied and TABLE_NAMES[HEAD] not in header.tensors:
        raise GsqflowError(
            f"{base} has no head, so llama.cpp would use the embedding in place of the model's own."
        )
    tensors |= _find_tables(model, header.tensors)
    size = GgufFile.open(base).normalized().with_file_type(0).size
    places = Places(file_bytes=size, weights=weights | tables, tensors=tensors)
    if not is_converted:
        check_carried(model, base, places, by_layer)
    return places


def _usual_slots(
    model: BlockModel, architecture: str | None, stored: Mapping[str, TensorPlace]
) -> dict[str, Slot]:
    """Return where converters usually put each weight, if the file has that place."""
    known = next((kind for kind, name in MODEL_ARCH_NAMES.items() if name == architecture), None)
    usual = TensorNameMap(known, len(model.blocks)).mapping if known else {}
    slots = {}
    for layer, block in enumerate(model.blocks):
        prefix = model.prefix(layer)
        for module, _ in block.named_modules():
            key = model.source_keys.get(weight := f"{prefix}{module}.weight", weight)
            spellings = (
                key.removesuffix(".weight"),
                prefix + module,
                f"model.layers.{layer}.{module}",
            )
            if names := [usual[each][1] for each in spellings if each in usual]:
                slots[weight] = f"{names[0]}.weight", 0
        experts = model.experts(layer)
        for number, projection in experts.places if experts else ():
            assert experts
            name = f"blk.{layer}.ffn_{projection.removesuffix('_proj')}_exps.weight"
            name = name if name in stored else f"blk.{layer}.ffn_gate_up_exps.weight"
            weight = f"{prefix}{expert_name(experts.local_name, number, projection)}.weight"
            slots[weight] = name, number
    return {weight: slot for weight, slot in slots.items() if slot[0] in stored}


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
    modules = dict(zip(model.table_names, (HEAD,) if model.is_tied else TABLES, strict=False))
    if per_layer := per_layer_parameter(model.source_keys):
        modules[per_layer] = PER_LAYER
    return {
        name: Weight(layer=None, module=module, shape=[*model.model.get_parameter(name).shape])
        for name, module in modules.items()
    }


def _find_tables(model: BlockModel, stored: Mapping[str, TensorPlace]) -> dict[str, Placed]:
    """A table's row belongs to a token and can't move, but a converter may cut unused ones."""
    embedding, head = model.table_names
    weights = {TABLE_NAMES[EMBEDDING]: embedding}
    weights[TABLE_NAMES[HEAD]] = embedding if model.is_tied else head
    if per_layer := per_layer_parameter(model.source_keys):
        weights[PER_LAYER_NAME] = per_layer
    return {
        name: _placed(place, [Piece(weight=weight, count=place.rows)])
        for name, weight in weights.items()
        if (place := stored.get(name)) and holds_first_rows(place, model, model.table_key(weight))
    }


def _find_matrices(
    matrices: Matrices,
    weights: Mapping[str, Weight],
    stored: Mapping[str, TensorPlace],
    slots: Mapping[str, Slot],
) -> dict[str, Placed]:
    widths = {weight.shape[1] for weight in weights.values() if not weight.is_norm}
    fitting = {n: p for n, p in stored.items() if len(p.shape) > 1 and p.shape[-1] in widths}
    matched: dict[str, list[Row]] = {}
    # Rows are compared in the file's own type. Most files have only routers in any but 16 bits.
    for dtype in (*HALF_TYPES.values(), torch.float32):
        of_type = {name: place for name, place in fitting.items() if compared_as(place) == dtype}
        if not of_type or not _incomplete(matched, weights):
            continue
        index = _RowIndex(matrices(), dtype, slots)
        for name, place in of_type.items():
            if rows := index.take(_stored_hashes(place), name, place.shape[-2]):
                matched[name] = rows
    # Half of a matrix is of no use, and nor is a tensor that has such a half in it.
    while spoilt := _holding(matched, _incomplete(matched, weights)):
        matched = {name: rows for name, rows in matched.items() if name not in spoilt}
    return {name: _placed(stored[name], _pieces(rows)) for name, rows in matched.items()}


class _RowIndex:
    def __init__(
        self, matrices: Iterable[tuple[str, Tensor]], dtype: torch.dtype, slots: Mapping[str, Slot]
    ) -> None:
        self._slots = slots
        self._hashes = {name: _hashes(rows, dtype) for name, rows in matrices}
        self._rows: dict[bytes, list[Row]] = defaultdict(list)
        for name, hashes in self._hashes.items():
            for number, digest in enumerate(hashes):
                self._rows[digest].append((name, number))
        self._taken: set[Row] = set()

    def take(self, hashes: list[bytes], tensor: str, height: int) -> list[Row]:
        """Return the model's row for each of a tensor's, or none if any is foreign or in doubt.

        `height` is that of one matrix, should the tensor be a stack.
        """
        if not all(digest in self._rows for digest in hashes):
            return []
        certain = {self._rows[known][0][0] for known in hashes if len(self._rows[known]) == 1}
        rows: list[Row] = []
        for position, digest in enumerate(hashes):
            row = self._following(rows[-1], digest) if rows else None
            if not (row := row or self._likeliest(digest, (tensor, position // height), certain)):
                self._taken -= set(rows)
                return []
            rows.append(row)
            self._taken.add(row)
        return rows

    def _following(self, previous: Row, digest: bytes) -> Row | None:
        name, number = row = previous[0], previous[1] + 1
        is_next = self._hashes[name][number : number + 1] == [digest] and row not in self._taken
        return row if is_next else None

    def _likeliest(self, digest: bytes, slot: Slot, certain: set[str]) -> Row | None:
        """Of equal rows, take one whose name belongs here, or else one of a matrix that is here."""

        def doubt(row: Row) -> tuple[bool, ...]:
            usual = self._slots.get(row[0])
            return usual != slot, row in self._taken, usual is not None, row[0] not in certain

        best = min(candidates := self._rows[digest], key=doubt)
        if self._slots.get(best[0]) == slot or best[0] in certain:
            return best
        has_rival = any(row[0] != best[0] and doubt(row) == doubt(best) for row in candidates)
        return None if has_rival else best


def _incomplete(matched: Mapping[str, list[Row]], weights: Mapping[str, Weight]) -> set[str]:
    """Return the matrices that lack rows."""
    seen: dict[str, set[int]] = defaultdict(set)
    for rows in matched.values():
        for name, number in rows:
            seen[name].add(number)
    return {
        name
        for name, weight in weights.items()
        if not weight.is_norm and len(seen[name]) < weight.shape[0]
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
            dtype = compared_as(place)
            theirs = _hashes(values_of(place).T, dtype)
            index = _RowIndex([(weight, matrix.T)], dtype, {})
            columns = [number for _, number in index.take(theirs, name, len(theirs))]
            # In their own order, they are those of a twin that couldn't be told apart.
            if len(set(columns)) == matrix.shape[1] and columns != sorted(columns):
                reordered[name] = _placed(place, [Piece(weight=weight, count=len(matrix))])
                reordered[name].columns = columns
                break
    return reordered


def _find_norms(
    prefix: str, block: Block, stored: Mapping[str, TensorPlace], slots: Mapping[str, Slot]
) -> dict[str, Placed]:
    """Match norms by their gains. Equal ones that no name tells apart count as missing."""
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
        if any(torch.equal(values, (gains.cpu() + offset).to(dtype).float()) for dtype in ADDED_IN)
    ]
    named = {norm: name for norm, name, _ in pairs if slots.get(prefix + norm) == (name, 0)}
    pairs = [
        (norm, name, offset)
        for norm, name, offset in pairs
        if named.get(norm) == name or (norm not in named and name not in named.values())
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


def _stored_hashes(place: TensorPlace) -> list[bytes]:
    parts = (finite_values(place, rows) for rows in portions(place.rows, place.shape[-1]))
    return [digest for values in parts for digest in _hashes(values, compared_as(place))]


def _hashes(rows: Tensor, dtype: torch.dtype) -> list[bytes]:
    values = rows.detach().to("cpu", dtype).contiguous() + 0  # which makes -0 a plain 0
    return [sha256(row).digest() for row in values.view(torch.uint8).numpy()]
