"""model.gguf: our codes and scales written over a base file, with nothing requantized.

The base is llama.cpp's converter's file, a quantized file to refine, or else one from
gguf/writer.py. Its metadata is copied with its repairs, and so is every tensor that a run
hasn't made, except that blocks which predict further tokens may be rounded.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.config.recipe import Quant
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.config.tensor_types import Entry
from gsqflow.errors import GsqflowError
from gsqflow.export.interface import Exporter, Metrics
from gsqflow.export.packed import TABLE_WEIGHT, PackedLayer, PackedParts
from gsqflow.export.rounding import rounded_tensor
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.packing import unpack_weight
from gsqflow.formats.table import TYPE_NAMES, TYPES
from gsqflow.formats.weight import SMALLEST_SCALE
from gsqflow.gguf.assembly import FileTensor, GgufFile, padded
from gsqflow.gguf.checkpoint import GgufCheckpoint, placed_by_name, stored_rows, values_of
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.multi_token import multi_token_matrices, multi_token_types
from gsqflow.gguf.names import gguf_name, per_layer_parameter
from gsqflow.gguf.origin import Origin, with_origin
from gsqflow.gguf.places import Placed, Places
from gsqflow.gguf.repair import repaired
from gsqflow.gguf.trimmed import filled
from gsqflow.gguf.writer import (
    commonest_file_type,
    float32_tensor,
    stored_parameters,
    unquantized_file,
)
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import Checkpoint, Overlay

LIBRARY_ROWS = 32


@dataclass(frozen=True)
class GgufOptions:
    """Reading a file needs only `places`."""

    places: Places | None = None  # of the weights, if the base is a converter's file
    base: Path | None = None  # that file, or the one to refine
    keeps_base: bool = False  # since refining was no better
    avoid: Collection[str] = ()  # types
    name: str = ""  # of the model, for a base of our own
    plain: Mapping[str, str] = field(default_factory=dict)  # 16-bit types by parameter, likewise
    multi_token: str | None = None  # the type of a converter's blocks that predict further tokens
    patterns: Sequence[Entry] = ()  # which may give their matrices other types
    origin: Origin = field(default_factory=Origin)
    most_bytes: int | None = None


class GgufExporter(Exporter):
    def __init__(self, options: GgufOptions) -> None:
        self._options = options

    def write(self, packed: PackedParts, path: Path) -> None:
        options, ours = self._options, _PackedTensors(packed, self._options.avoid)
        base = self._base(packed.original, ours.types, path.parent)
        places = options.places
        placements = places.tensors if places else placed_by_name(packed.original, base.tensors)
        tensors = dict(base.tensors)
        for name, placed in placements.items():
            if not options.keeps_base and any(p.weight in ours.sources for p in placed.pieces):
                tensors[name] = ours.file_tensor(name, placed)
        tensors |= self._multi_token(len(packed.original.blocks))
        with_origin(replace(base, tensors=tensors), options.origin, options.most_bytes).write(path)

    def _multi_token(self, layers: int) -> dict[str, FileTensor]:
        options = self._options
        if not (options.base and options.places):
            return {}
        matrices = multi_token_matrices(read_header(options.base).tensors, layers)
        types = multi_token_types(matrices, options.multi_token, options.patterns)
        return {name: rounded_tensor(matrices[name], taken) for name, taken in types.items()}

    def _base(self, model: BlockModel, types: Mapping[str, str], scratch: Path) -> GgufFile:
        """Return the base, with the metadata of an export whose tensors have these `types`."""
        options = self._options
        if not options.base:
            return unquantized_file(model, options.name, {**options.plain, **types}, scratch)
        base = repaired(options.base, model)
        if not options.places:  # a refined file keeps its types
            return base
        file_type = commonest_file_type(types.values())
        file_type = file_type or read_header(options.base).values.get("general.file_type", 0)
        return filled(base, options.places, model).normalized().with_file_type(file_type)

    def read(self, path: Path, original: BlockModel) -> Checkpoint:
        file = GgufCheckpoint(path, original, places := self._options.places)
        return _over_original(file, places) if places else file

    def verify(self, packed: PackedParts, path: Path) -> Metrics:
        ours = _PackedTensors(packed, self._options.avoid)
        file = GgufCheckpoint(path, packed.original, self._options.places)
        if not self._options.keeps_base:
            ours.compare_with(file)
        # A file in which nothing is quantized is judged by all of its matrices.
        keys = ours.types or [key for key in file.keys if len(file.shape(key)) > 1]
        tensors = {tensor.start: tensor for key in keys for tensor in file.tensors_of(key)}.values()
        types = Counter(TYPE_NAMES[tensor.type_number] for tensor in tensors if ours.types)
        weights = sum(math.prod(tensor.shape) for tensor in tensors)
        return {
            "model_bytes": path.stat().st_size,
            "bits_per_weight": 8 * sum(tensor.size for tensor in tensors) / weights,
            "types": dict(types),
        }


def gguf_bytes_besides(
    model: BlockModel, keys: Collection[str], types: Mapping[str, str], name: str, scratch: Path
) -> int:
    """Return the size of a file, without the data of the source's tensors that `keys` names."""
    chosen = [parameter for parameter, key in stored_parameters(model).items() if key in keys]
    types = {**types, **dict.fromkeys(chosen, "q8_0")}  # the header is as long for any type
    base = unquantized_file(model, name, types, scratch)
    return base.size - sum(padded(base.tensors[gguf_name(parameter)].size) for parameter in chosen)


class _PackedTensors:
    """The matrices and norms that a run has made, by their names in the model."""

    def __init__(self, packed: PackedParts, avoid: Collection[str]) -> None:
        self._original, self.sources = packed.original, packed.by_name()
        self.types = {  # of the matrices
            table.parameters[0]: table.scheme.gguf_type(table.tensors.shape(TABLE_WEIGHT)[1], avoid)
            for table in packed.tables
        }
        for layer in packed.layers:
            experts = layer.experts.local_name if layer.experts else None
            for name in sorted(layer.tensors.quantized):
                key = packed.original.prefix(layer.number) + name
                scheme = layer.schemes.of_packed(name.removesuffix(".weight"), experts)
                self.types[key] = scheme.gguf_type(layer.tensors.shape(name)[1], avoid)
        # A file's tensor may have the rows of several matrices in turn.
        self._encoded = lru_cache(maxsize=3)(self._encode)

    def file_tensor(self, name: str, placed: Placed) -> FileTensor:
        """Lay our weights out as the base has the original ones."""
        type_name, *others = {self.types.get(piece.weight) for piece in placed.pieces}
        if others:
            raise GsqflowError(f"{name} would have to hold several types at once.")
        if type_name is None:
            (norm,) = placed.pieces
            return float32_tensor(self._read(norm.weight)[norm.rows] + placed.offset, placed.shape)
        kind = TYPES[type_name]

        def read() -> Iterator[bytes]:
            for piece in placed.pieces:
                blocks = self._encoded(piece.weight)[piece.rows].unflatten(1, (-1, kind.size))
                if placed.columns:
                    first_columns = placed.columns[:: kind.block]
                    blocks = blocks[:, [column // kind.block for column in first_columns]]
                yield blocks.numpy().tobytes()

        return FileTensor(kind.number, placed.shape, kind.bytes_for(placed.weights), read)

    def compare_with(self, file: GgufCheckpoint) -> None:
        """Refuse any difference, but for the rounding of scales to float16."""
        in_file = set(file.keys)
        for key, (checkpoint, name) in self.sources.items():
            if key in self.types:
                weight = unpack_weight(checkpoint.read_parts(name))
                expected = replace(weight, scales=weight.scales.half()).dequantize()
            else:
                expected = self._read(key)
            if key in in_file:
                rows = file.held_rows(key)
                expected, actual = expected[rows], file.read(key)[rows]
            else:  # a norm that has no place in a converter's file, and so must be as it was
                actual = self._original.checkpoint.read(self._original.source_keys[key]).float()
            is_alike = _is_alike(actual, expected)
            if key in in_file and key in self.types:
                is_alike &= all(map(_library_agrees, file.tensors_of(key)))
            if not is_alike:
                raise GsqflowError(
                    f"{key} in the new GGUF file differs from the packed layer, so the export is "
                    "discarded. The layers are kept."
                )

    def _read(self, key: str) -> Tensor:
        checkpoint, name = self.sources[key]
        return checkpoint.read(name).float()

    def _encode(self, key: str) -> Tensor:
        """Return `[rows, bytes]` of a matrix in its type."""
        checkpoint, name = self.sources[key]
        return gguf_format(self.types[key]).encode(unpack_weight(checkpoint.read_parts(name)))


def _is_alike(actual: Tensor, expected: Tensor) -> bool:
    """A gain is rounded when one is added to it. Most tensors pass the quicker test."""
    most = 4 * SMALLEST_SCALE
    return torch.equal(actual, expected) or torch.allclose(actual, expected, rtol=0, atol=most)


def _library_agrees(tensor: TensorPlace) -> bool:
    """Hold our decoding of a tensor's first rows to that of llama.cpp's library, which is slow."""
    rows = range(min(tensor.rows, LIBRARY_ROWS))
    theirs = gguf_format(TYPE_NAMES[tensor.type_number]).dequantize(stored_rows(tensor, rows))
    return _is_alike(values_of(tensor, rows), theirs)


def _over_original(file: GgufCheckpoint, places: Places) -> Checkpoint:
    """Return the model's weights, with those of a converter's file wherever it has them."""
    model, layers = file.original, []
    for layer in range(len(model.blocks)):
        keys = (key for key in file.keys if places.weights[key].layer == layer)
        named = {key.removeprefix(model.prefix(layer)): (file, key) for key in keys}
        missing = [weight.module for weight in places.missing if weight.layer == layer]
        schemes = Schemes(layer, Quant(), Patterns(formats=dict.fromkeys(missing)))
        layers.append(PackedLayer(model, schemes, Overlay(file, file.keys, named)))
    embedding, head = model.table_names
    tables = {embedding: embedding, head: embedding if model.is_tied else head}
    if per_layer := per_layer_parameter(model.source_keys):
        tables[per_layer] = per_layer
    added = {
        model.source_keys[name]: (file, key)
        for name, key in tables.items()
        if name in model.source_keys and key in file.keys
    }
    return PackedParts(model, layers).over(Overlay(model.checkpoint, added, added))
