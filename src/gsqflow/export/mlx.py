"""model-mlx/: a folder that stock mlx-lm loads. Neither writing nor reading it needs MLX."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.export.folder import write_side_files
from gsqflow.export.interface import Exporter, Metrics
from gsqflow.export.mlx_config import Schemes, mlx_config
from gsqflow.export.mlx_layout import MlxTensor, mlx_tensors
from gsqflow.export.packed import PackedParts
from gsqflow.export.stock import is_same
from gsqflow.export.writer import Entry, dense_entry, write_weights
from gsqflow.files import size_on_disk
from gsqflow.formats.affine import MLX_PARTS, from_mlx, to_mlx
from gsqflow.formats.packing import CODES, SCALE, unpack_weight
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.layout import BIAS
from gsqflow.models.shape import MLX_KEY, read_model_config
from gsqflow.models.sources.checkpoint import CPU, Checkpoint
from gsqflow.models.sources.model_files import weight_files

Source = tuple[Checkpoint, str]  # where a tensor is, and under which key


class MlxExporter(Exporter):
    def write(self, packed: PackedParts, path: Path) -> None:
        model, ours = packed.original, packed.by_name()
        entries: list[Entry] = []
        schemes: Schemes = {}
        for tensor in mlx_tensors(model):
            sources = [ours[name] for name in tensor.names if name in ours]
            if sources and sources[0][1] in sources[0][0].quantized:
                schemes[tensor.path] = _scheme(*sources[0])
                entries += _quantized_entries(tensor, sources)
            elif tensor.is_stack:
                entries.append(_dense_stack(tensor))
            else:
                original = model.checkpoint, model.source_keys[tensor.names[0]]
                entries.append(_dense_entry(tensor, *(sources[0] if sources else original)))
        path.mkdir()
        write_weights(entries, path)
        write_side_files(model, mlx_config(model, schemes), path)

    def read(self, path: Path, original: BlockModel) -> Checkpoint:
        return MlxCheckpoint(path, original)

    def verify(self, packed: PackedParts, path: Path) -> Metrics:
        export = MlxCheckpoint(path, packed.original)
        for name, (checkpoint, key) in packed.by_name().items():
            if not is_same(export.read(name), checkpoint.read(key)):
                raise GsqflowError(
                    f"{name} in the new {path.name}/ differs from the packed layer, so the export "
                    "is discarded. The layers are kept."
                )
        size = sum(map(size_on_disk, weight_files(path)))
        return {"model_bytes": size, "bits_per_weight": export.bits_per_weight()}


class MlxCheckpoint(Checkpoint):
    """The weights of an MLX export, by their names in the model."""

    def __init__(self, folder: Path, model: BlockModel) -> None:
        super().__init__([])
        self._file = Checkpoint(weight_files(folder))
        self._quantization = read_model_config(folder).get(MLX_KEY, {})
        # The tensors that hold each weight, with its place in any that is a stack.
        self._pieces: dict[str, list[tuple[MlxTensor, int]]] = defaultdict(list)
        for tensor in mlx_tensors(model):
            for number, name in enumerate(tensor.names if tensor.key in self._file.stored else ()):
                self._pieces[name].append((tensor, number))
        self.keys = sorted(self._pieces)

    def shape(self, key: str) -> list[int]:
        tensor = self._pieces[key][0][0]
        shape = self._file.shape(tensor.key)[tensor.is_stack :]
        if bits := self._bits(tensor):
            shape[-1] = 32 * shape[-1] // bits
        if tensor.parts > 1:
            shape[1 if tensor.experts else 0] *= tensor.parts
        return shape

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        (tensor, number), *others = self._pieces[key]
        if not others and not tensor.experts:  # such as a table, which is read in parts
            return self._values(tensor, rows, device)
        if tensor.is_stack:
            values = self._values(tensor, range(number, number + 1), device)
        else:
            parts = [self._values(each, None, device) for each, _ in self._pieces[key]]
            values = torch.cat(parts, 1 if tensor.experts else 0)
            if tensor.experts:
                values = tensor.experts.layout.to_module(_stack_of(tensor), values)
        return values[rows.start : rows.stop] if rows else values

    def bits_per_weight(self) -> float:
        """Count the quantized weights' codes, scales and biases. Packed ones may lack biases."""
        stored = weights = 0
        for tensor in {t.key: t for pieces in self._pieces.values() for t, _ in pieces}.values():
            if bits := self._bits(tensor):
                code_bits, scales = 32 * prod(self._file.shape(tensor.key)), f"{tensor.path}.scales"
                scale_bits = 8 * self._file.dtype(scales).itemsize * prod(self._file.shape(scales))
                stored += code_bits + 2 * scale_bits  # there are as many biases
                weights += code_bits // bits
        return stored / weights if weights else 16.0

    def _bits(self, tensor: MlxTensor) -> int | None:
        if not tensor.key.endswith(".weight") or f"{tensor.path}.scales" not in self._file.stored:
            return None
        return self._quantization.get(tensor.path, self._quantization)["bits"]

    def _values(self, tensor: MlxTensor, rows: range | None, device: torch.device) -> Tensor:
        def stored(key: str) -> Tensor:
            values = self._file.read_stored(key, rows)
            return values[0] if tensor.is_stack else values

        if not (bits := self._bits(tensor)):
            return stored(tensor.key).to(device)
        weight = from_mlx({part: stored(f"{tensor.path}.{part}") for part in MLX_PARTS}, bits)
        return weight.to(device).dequantize()


def _scheme(checkpoint: Checkpoint, key: str) -> tuple[int, int]:
    width, stored = checkpoint.shape(key)[1], checkpoint.stored
    words, groups = (stored[key.removesuffix("weight") + part].shape[1] for part in (CODES, SCALE))
    return 32 * words // width, width // groups


def _quantized_entries(tensor: MlxTensor, sources: list[Source]) -> Iterator[Entry]:
    first, first_key = sources[0]
    bits = _scheme(first, first_key)[0]

    def read(part: str) -> Iterator[Tensor]:
        for checkpoint, key in sources:
            weight = unpack_weight(checkpoint.read_parts(key))
            yield to_mlx(weight, bits)[part].chunk(tensor.parts)[tensor.part]

    for part in MLX_PARTS:
        like = first.stored[
            first_key.removesuffix("weight") + (CODES if part == "weight" else SCALE)
        ]
        shape = [len(sources)] * tensor.is_stack + [like.shape[0] // tensor.parts, like.shape[1]]
        dtype = "U32" if part == "weight" else like.dtype
        yield Entry(f"{tensor.path}.{part}", dtype, shape, partial(read, part))


def _dense_stack(tensor: MlxTensor) -> Entry:
    experts = tensor.experts
    assert experts
    start = len(experts.name) - len(experts.local_name)
    linears = [name[start:].removesuffix(".weight") for name in tensor.names]

    def read() -> Iterator[Tensor]:
        for numbers in experts.slices:
            matrices = experts.read_linears(numbers)
            yield from (matrices[linears[number]] for number in numbers)

    shape = [experts.count, *experts.linear_shapes[linears[0]]]
    return dense_entry(tensor.key, experts.dtype, shape, read)


def _dense_entry(tensor: MlxTensor, checkpoint: Checkpoint, key: str) -> Entry:
    shape, side = list(checkpoint.shape(key)), 1 if tensor.experts else 0
    if tensor.parts > 1:
        shape[side] //= tensor.parts

    def read() -> Iterator[Tensor]:
        values = checkpoint.read(key)
        if tensor.experts:
            values = tensor.experts.layout.from_module(_stack_of(tensor), values)
        yield values.chunk(tensor.parts, side)[tensor.part] if tensor.parts > 1 else values

    return dense_entry(tensor.key, checkpoint.dtype(key), shape, read)


def _stack_of(biases: MlxTensor) -> str:
    return biases.names[0].rpartition(".")[2].removesuffix(BIAS)
