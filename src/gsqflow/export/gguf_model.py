"""model.gguf: our codes and scales in llama.cpp's types, with nothing requantized."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGUFWriter
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.export.layers import PackedLayer
from gsqflow.export.packed_tables import TABLE_WEIGHT, PackedTable
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.packing import unpack_weight
from gsqflow.formats.table import TYPE_NAMES, TYPES, UNQUANTIZED
from gsqflow.formats.weight import SMALLEST_SCALE
from gsqflow.gguf.assembly import padded
from gsqflow.gguf.checkpoint import GgufCheckpoint, InFile, in_file_order
from gsqflow.gguf.metadata import rope_factors, write_metadata
from gsqflow.gguf.names import gguf_name
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import Checkpoint

logger = logging.getLogger("gsqflow.export")

PLAIN_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
UNQUANTIZED_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
# Each tensor that we made, with its name where it lies, by its name in the model.
Packed = dict[str, tuple[Checkpoint, str]]


class GgufTensors:
    """Our tensors, and the types that they take in a file."""

    def __init__(
        self,
        model: BlockModel,
        layers: Sequence[PackedLayer],
        tables: Sequence[PackedTable],
        avoid: Collection[str],
    ) -> None:
        self._model = model
        self.packed: Packed = {t.parameters[0]: (t.tensors, TABLE_WEIGHT) for t in tables}
        schemes = {table.parameters[0]: table.scheme for table in tables}
        for layer in layers:
            experts = layer.experts.local_name if layer.experts else None
            for name in layer.tensors.keys:
                self.packed[key := model.prefix(layer.number) + name] = layer.tensors, name
                if name in layer.tensors.quantized:
                    schemes[key] = layer.schemes.of_packed(name.removesuffix(".weight"), experts)
        self.types = {
            key: scheme.gguf_type(self.packed[key][0].shape(self.packed[key][1])[1], avoid)
            for key, scheme in schemes.items()
        }

    def read(self, key: str) -> Tensor:
        tensors, name = self.packed[key]
        return tensors.read(name).float()

    def encoded(self, key: str) -> Tensor:
        """Return `[rows, bytes]` of a quantized tensor in its type."""
        return _encoded(key, self.packed, self.types[key])

    def write_into(self, path: Path) -> None:
        """Replace the tensors of a file that has them in the same types."""
        places = GgufCheckpoint(path, self._model).places
        with path.open("r+b") as file:
            for key, type_name in self.types.items():
                file.seek(places[key].start)
                file.write(_blocks(self._model, key, self.packed, type_name).tobytes())

    def verify(self, written: InFile) -> None:
        """Only a scale too small for float16's precision may change a weight, and then barely."""
        rounded, in_file = 0, set(written.keys)
        for key in self.packed:
            expected = self.read(key)
            if key in in_file:
                rows = written.held_rows(key)
                expected, actual = expected[rows], written.read(key)[rows]
            else:  # a norm that has no place in a base file, and so must be as it was
                actual = self._model.checkpoint.read(self._model.source_keys[key]).float()
            if torch.equal(actual, expected):
                continue
            if not torch.allclose(actual, expected, rtol=0, atol=self._most_rounding(key)):
                raise GsqflowError(
                    f"{key} in the new GGUF file differs from the packed layer, so the export is "
                    "discarded. The layers are kept."
                )
            rounded += int((actual != expected).count_nonzero()) if key in self.types else 0
        if rounded:
            logger.warning(
                "%d weights have scales too small for float16, and differ slightly in the GGUF "
                "file. `quant: {scale_type: float16}` trains scales that it holds exactly.",
                rounded,
            )

    def metrics(self, path: Path, written: InFile) -> dict[str, Any]:
        """`written` is the file at `path`."""
        # A file in which nothing is quantized is judged by all of its matrices.
        keys = self.types or [key for key in written.keys if len(written.shape(key)) > 1]
        places = {each.start: each for key in keys for each in written.tensors_of(key)}.values()
        types = Counter(TYPE_NAMES[place.type_number] for place in places if self.types)
        weights = sum(math.prod(place.shape) for place in places)
        return {
            "model_bytes": path.stat().st_size,
            "bits_per_weight": 8 * sum(place.size for place in places) / weights,
            "types": dict(types),
        }

    def _most_rounding(self, key: str) -> float:
        """Half of float16's least step, times the largest code."""
        lowest = gguf_format(self.types[key]).grid.low if key in self.types else 0
        return max(4, -lowest / 2) * SMALLEST_SCALE


def commonest_file_type(types: Collection[str]) -> int | None:
    quantized = [each for each in types if each in TYPES]
    for name, _ in Counter(quantized or types).most_common(1):
        return UNQUANTIZED.get(name) or TYPES[name].file_type
    return None


def gguf_bytes_besides(
    model: BlockModel, keys: Collection[str], types: Mapping[str, str], name: str, scratch: Path
) -> int:
    """Return the size of a file, without the data of the source's tensors that `keys` names."""
    own = {key for key, stored in _tensor_keys(model).items() if stored in keys}
    types = dict(types) | dict.fromkeys(own, "q8_0")  # the header is as long for any type
    _begin(model, types, name, path := scratch / "header").close()
    header = path.stat().st_size
    path.unlink()
    sizes = [
        _place(model, *each, types)[1] for each in _tensor_keys(model).items() if each[0] not in own
    ]
    factors = rope_factors(model)
    return sum(map(padded, [header, *sizes, 0 if factors is None else factors.nbytes]))


def write_gguf(
    model: BlockModel, packed: Packed, types: Mapping[str, str], name: str, path: Path
) -> None:
    """Tensors that have none of the `types` are written as the source has them."""
    with closing(_begin(model, types, name, path)) as writer:
        for key, stored in _tensor_keys(model).items():
            if types.get(key) in TYPES:
                writer.write_tensor_data(_blocks(model, key, packed, types[key]))
                continue
            tensors, own_name = packed.get(key, (model.checkpoint, stored))
            original = tensors.read(own_name)
            values = original.to(_plain_type(model, key, stored, types))
            if values.dtype == torch.float16 and (values.isinf() & original.isfinite()).any():
                raise GsqflowError(f"{key} has values too large for f16. Store it as bf16.")
            values = in_file_order(model, gguf_name(key), values)
            writer.write_tensor_data(values.view(torch.uint8).numpy())
        if (factors := rope_factors(model)) is not None:
            writer.write_tensor_data(factors.numpy())


def _begin(model: BlockModel, types: Mapping[str, str], name: str, path: Path) -> GGUFWriter:
    """Write all that comes before the tensors' data."""
    writer = GGUFWriter(path, model.config.model_type)
    writer.add_name(name)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    if file_type := commonest_file_type(types.values()):
        writer.add_file_type(file_type)
    write_metadata(writer, model)
    for key, stored in _tensor_keys(model).items():
        number, size = _place(model, key, stored, types)
        shape = model.checkpoint.shape(stored)
        writer.add_tensor_info(gguf_name(key), shape, np.dtype("int8"), size, number)
    if (factors := rope_factors(model)) is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, np.dtype("f4"), factors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _tensor_keys(model: BlockModel) -> dict[str, str]:
    """Return the source's key for each of a file's tensors, by its name in the model."""
    keys, (embedding, head) = dict(model.source_keys), model.table_names
    if model.is_tied:  # either may be the one that is stored
        keys[embedding] = keys.get(embedding) or keys[head]
        keys.pop(head, None)
    return {name: keys[name] for name in model.model.state_dict() if name in keys}


def _place(model: BlockModel, key: str, stored: str, types: Mapping[str, str]) -> tuple[Any, int]:
    """Return the number of a tensor's type, and its bytes."""
    weights = math.prod(model.checkpoint.shape(stored))
    if block := TYPES.get(types.get(key, "")):
        return block.number, block.bytes_for(weights)
    dtype = _plain_type(model, key, stored, types)
    return PLAIN_TYPES[dtype], weights * dtype.itemsize


def _plain_type(model: BlockModel, key: str, stored: str, types: Mapping[str, str]) -> torch.dtype:
    if len(model.checkpoint.shape(stored)) == 1:  # llama.cpp needs gains and biases in float32
        return torch.float32
    return UNQUANTIZED_TYPES[types[key]] if key in types else model.checkpoint.dtype(stored)


def _blocks(model: BlockModel, key: str, packed: Packed, type_name: str) -> np.ndarray:
    return in_file_order(model, gguf_name(key), _encoded(key, packed, type_name)).numpy()


def _encoded(key: str, packed: Packed, type_name: str) -> Tensor:
    tensors, name = packed[key]
    return gguf_format(type_name).encode(unpack_weight(tensors.read_parts(name)))
