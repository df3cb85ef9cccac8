"""Lazy access to the tensors in safetensors files, dense or quantized."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.models.experts.joint import usual_keys
from gsqflow.models.shape import dtype_name, read_model_config, text_values
from gsqflow.models.sources.dequantize import (
    FACTOR_SUFFIXES,
    LEVELS_SUFFIX,
    MXFP4_CODES,
    MXFP4_SCALES,
    PACKED_SUFFIX,
    SCALE_SUFFIXES,
    SHAPE_SUFFIX,
    SUFFIXES,
    dequantize,
)
from gsqflow.models.sources.model_files import weight_files

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TYPES = FLOAT_TYPES | {
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
# A quantized source's settings for activations and caches, which mean nothing without it.
RUNTIME_PARTS = (".input_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale")
CPU = torch.device("cpu")
FACTOR_METHOD, FACTOR_FORMAT = "gsqflow-littlebit", 1  # in the config of a model of binary factors


Edit = Callable[[Tensor, slice], Tensor]  # given some rows of a stored tensor, and which they are


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str  # as safetensors names it
    shape: list[int]
    start: int
    size: int
    # Where the rows of several tensors alternate, `start` and `size` are those of them all.
    turn: int = 0
    turns: int = 1


class Checkpoint:
    """A model's tensors. A quantized one has its plain key, and is dequantized when it is read."""

    def __init__(
        self,
        paths: Iterable[Path],
        dtype: torch.dtype = torch.float32,
        block: list[int] | None = None,
        stored: Mapping[str, Stored] | None = None,
    ) -> None:
        """Read the headers. Quantized tensors stand for `dtype`; an FP8 scale covers `block`.

        A subclass that reads in its own way describes its tensors in `stored`.
        """
        self._dtype, self._block = dtype, block
        self.stored = dict(stored or {})
        self.edits: dict[str, Edit] = {}  # as by an adapter
        self.transposed: set[str] = set()
        for path in paths:
            self.stored |= _read_header(path)
        middle = FACTOR_SUFFIXES["middle"]
        self.factored = {
            k.removesuffix(middle) for k in self.stored if k.endswith(f".weight{middle}")
        }
        self.quantized = self.factored | {
            plain
            for key, each in self.stored.items()
            if key.endswith(PACKED_SUFFIX) or each.dtype.startswith("F8") or each.dtype == "I8"
            for plain in [key.removesuffix(PACKED_SUFFIX)]
            if any(plain + suffix in self.stored for suffix in SCALE_SUFFIXES)
        }
        in_blocks = (k.removesuffix(MXFP4_CODES) for k in self.stored if k.endswith(MXFP4_CODES))
        self.quantized |= {key for key in in_blocks if key + MXFP4_SCALES in self.stored}
        parts = {key + suffix for key in self.quantized for suffix in SUFFIXES}
        unused = RUNTIME_PARTS if self.quantized else ()
        plain = (key for key in self.stored if key not in parts and not key.endswith(unused))
        self.keys = sorted([*plain, *self.quantized])

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        config = read_model_config(folder)
        quantization = text_values(config).get("quantization_config") or {}
        if quantization.get("quant_method") == FACTOR_METHOD and (
            quantization.get("format_version", 0) > FACTOR_FORMAT
        ):
            raise GsqflowError(f"{folder} was written by a later gsqflow. Upgrade gsqflow.")
        schemes = (
            group.get("weights") or {} for group in quantization.get("config_groups", {}).values()
        )
        blocks = [
            quantization.get("weight_block_size"),
            *(s.get("block_structure") for s in schemes),
        ]
        dtypes = {str(dtype): dtype for dtype in FLOAT_TYPES.values()}
        dtype = dtypes.get(f"torch.{dtype_name(config)}", torch.bfloat16)
        return cls(weight_files(folder), dtype, next(filter(None, blocks), None))

    def mark_transposed(self, key: str) -> None:
        """Note that a matrix is `[inputs, outputs]` where it is dense. It is read the other way."""
        self.transposed.add(key)

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        """Read a tensor, or some of its `rows`. A quantized one comes in float32."""
        if key not in self.quantized:
            if key in self.transposed:
                wanted = slice(rows.start, rows.stop) if rows else slice(None)
                return self.read_stored(key).to(device).t()[wanted].contiguous()
            return self.read_stored(key, rows).to(device)
        if rows is not None and not self._has_parts_by_row(key):
            return self.read(key)[rows.start : rows.stop].to(device)
        parts = {
            part.removeprefix(key): self.read_stored(part, None if _is_common(part) else rows)
            for part in self.parts(key)
        }
        return dequantize(key, {n: part.to(device) for n, part in parts.items()}, self._block)

    def _has_parts_by_row(self, key: str) -> bool:
        """Not so where scales or zero points span rows."""
        shapes = (self.stored[part].shape for part in self.parts(key) if not _is_common(part))
        return key not in self.factored and len({shape[0] for shape in shapes if shape}) == 1

    def read_parts(self, key: str) -> dict[str, Tensor]:
        """Read what is stored for a tensor, by the last part of each key."""
        return {part.rpartition(".")[2]: self.read_stored(part) for part in self.parts(key)}

    def parts(self, key: str) -> list[str]:
        """Return the keys of what is stored for a tensor."""
        suffixes = SUFFIXES if key in self.quantized else ("",)
        return [key + suffix for suffix in suffixes if key + suffix in self.stored]

    def read_stored(self, key: str, rows: range | None = None) -> Tensor:
        """Read by offset. The library would parse the header again, or keep the pages mapped."""
        stored = self.stored[key]
        shape, start, size = stored.shape, stored.start, stored.size
        if rows is not None and shape:
            row = size // shape[0]
            count = len(range(shape[0])[rows.start : rows.stop])
            shape, start, size = [count, *shape[1:]], start + rows.start * row, count * row
        data = torch.empty(size, dtype=torch.uint8)
        with stored.path.open("rb") as file:
            file.seek(start)
            if file.readinto(data.numpy().data) != size:
                raise GsqflowError(f"{stored.path} was cut short while it was being read.")
        if stored.turns > 1:
            data = data.view(shape[0], stored.turns, -1)[:, stored.turn].contiguous()
        tensor = data.view(TYPES[stored.dtype]).view(shape)
        if key in self.edits:
            return self.edits[key](tensor, slice(rows.start, rows.stop) if rows else slice(None))
        return tensor

    def dtype(self, key: str) -> torch.dtype:
        if key in self.quantized:
            return self._dtype
        name = self.stored[key].dtype
        if name not in FLOAT_TYPES:
            raise GsqflowError(f"{key} is stored as {name}, with no scales that can be read.")
        return FLOAT_TYPES[name]

    def shape(self, key: str) -> list[int]:
        if key in self.factored:
            return [
                self.stored[key + FACTOR_SUFFIXES[part]].shape[1] for part in ("rows", "columns")
            ]
        if key in self.stored:
            is_turned = key in self.transposed and key not in self.quantized
            return self.stored[key].shape[:: -1 if is_turned else 1]
        if key + MXFP4_CODES in self.stored:
            *stack, outputs, blocks, size = self.stored[key + MXFP4_CODES].shape
            return [*stack, 2 * blocks * size, outputs]
        return self.read_stored(key + SHAPE_SUFFIX).tolist()

    def only(self, keys: Collection[str]) -> Self:
        part = copy(self)
        part.keys = sorted(keys)
        return part

    def weight_count(self) -> int:
        return sum(math.prod(self.shape(key)) for key in self.keys)


class Overlay(Checkpoint):
    """A checkpoint with some of its tensors taken from others."""

    def __init__(
        self,
        base: Checkpoint,
        removed: Collection[str],
        added: Mapping[str, tuple[Checkpoint, str]],
    ) -> None:
        super().__init__([])
        self._sources = {key: (base, key) for key in base.keys if key not in removed} | {**added}
        self.keys = sorted(self._sources)

    def mark_transposed(self, key: str) -> None:
        super().mark_transposed(key)
        checkpoint, name = self._sources[key]
        checkpoint.mark_transposed(name)

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        checkpoint, name = self._sources[key]
        return checkpoint.read(name, rows, device)

    def shape(self, key: str) -> list[int]:
        checkpoint, name = self._sources[key]
        return checkpoint.shape(name)


def _is_common(part: str) -> bool:
    """Whether a part of a quantized tensor holds for all its rows."""
    return part.endswith((SHAPE_SUFFIX, LEVELS_SUFFIX))


def _read_header(path: Path) -> dict[str, Stored]:
    try:
        # The first checks the whole layout. For torch it would need memory for all of the file.
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise GsqflowError(f"{path} is not a readable safetensors file: {error}") from error
    header.pop("__metadata__", None)
    tensors: dict[str, Stored] = {}
    for key, entry in header.items():
        if entry["dtype"] not in TYPES:
            raise GsqflowError(f"{path} holds {key} as {entry['dtype']}, which can't be read.")
        start, end = entry["data_offsets"]
        stored = Stored(path, entry["dtype"], entry["shape"], 8 + length + start, end - start)
        tensors |= _by_usual_keys(key, stored)
    return tensors


def _by_usual_keys(key: str, stored: Stored) -> dict[str, Stored]:
    keys = usual_keys(key)
    if len(keys) == 1:
        return {keys[0]: stored}
    if len(stored.shape) != 2 or not stored.size or stored.shape[0] % len(keys):
        raise GsqflowError(
            f"{stored.path} holds {key} as {stored.shape}, which can't be the rows of "
            f"{len(keys)} like matrices."
        )
    shape = [stored.shape[0] // len(keys), stored.shape[1]]
    return {k: replace(stored, shape=shape, turn=n, turns=len(keys)) for n, k in enumerate(keys)}
