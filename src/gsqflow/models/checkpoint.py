"""Lazy access to the tensors in safetensors files, dense or quantized."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.models.dequantize import (
    PACKED_SUFFIX,
    SCALE_SUFFIXES,
    SHAPE_SUFFIX,
    SUFFIXES,
    dequantize,
)
from gsqflow.planning.shape import dtype_name, read_model_config, text_values
from gsqflow.planning.sources import weight_files

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A quantized source's settings for activations and caches, which mean nothing without it.
RUNTIME_PARTS = (".input_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale")
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str  # as safetensors names it
    shape: list[int]


class Checkpoint:
    """A quantized tensor appears under its plain key, and is dequantized when it is read."""

    def __init__(
        self,
        paths: Iterable[Path],
        dtype: torch.dtype = torch.float32,
        block: list[int] | None = None,
    ) -> None:
        """`dtype` is what quantized tensors stand for, and `block` an FP8 scale's reach."""
        self._dtype, self._block = dtype, block
        self.stored: dict[str, Stored] = {}
        for path in paths:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(key)
                    self.stored[key] = Stored(path, tensor.get_dtype(), tensor.get_shape())
        self.quantized = {
            plain
            for key, stored in self.stored.items()
            if key.endswith(PACKED_SUFFIX) or stored.dtype.startswith("F8") or stored.dtype == "I8"
            for plain in [key.removesuffix(PACKED_SUFFIX)]
            if any(plain + suffix in self.stored for suffix in SCALE_SUFFIXES)
        }
        parts = {key + suffix for key in self.quantized for suffix in SUFFIXES}
        unused = RUNTIME_PARTS if self.quantized else ()
        plain = (key for key in self.stored if key not in parts and not key.endswith(unused))
        self.keys = sorted([*plain, *self.quantized])

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        config = read_model_config(folder)
        quantization = text_values(config).get("quantization_config") or {}
        schemes = (
            each.get("weights") or {} for each in quantization.get("config_groups", {}).values()
        )
        blocks = [
            quantization.get("weight_block_size"),
            *(s.get("block_structure") for s in schemes),
        ]
        dtypes = {str(dtype): dtype for dtype in FLOAT_TYPES.values()}
        dtype = dtypes.get(f"torch.{dtype_name(config)}", torch.bfloat16)
        return cls(weight_files(folder), dtype, next(filter(None, blocks), None))

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        """Read a tensor, or some `rows` of a stack. A quantized one comes in float32."""
        if key not in self.quantized:
            return self.read_stored(key, rows).to(device)
        parts = {p.removeprefix(key): self.read_stored(p, rows).to(device) for p in self.parts(key)}
        return dequantize(key, parts, self._block)

    def parts(self, key: str) -> list[str]:
        """Return the keys of what is stored for a tensor."""
        suffixes = SUFFIXES if key in self.quantized else ("",)
        return [key + suffix for suffix in suffixes if key + suffix in self.stored]

    def read_stored(self, key: str, rows: range | None = None) -> Tensor:
        # Opened for each read: a mapping that stayed open would keep every page read resident.
        with _open(self.stored[key].path) as file:
            if rows is None or not self.stored[key].shape:
                return file.get_tensor(key)
            return file.get_slice(key)[rows.start : rows.stop]

    def dtype(self, key: str) -> torch.dtype:
        if key in self.quantized:
            return self._dtype
        name = self.stored[key].dtype
        if name not in FLOAT_TYPES:
            raise GsqflowError(f"{key} is stored as {name}, with no scales that can be read.")
        return FLOAT_TYPES[name]

    def shape(self, key: str) -> list[int]:
        if key in self.stored:
            return self.stored[key].shape
        return self.read_stored(key + SHAPE_SUFFIX).tolist()

    def weight_count(self) -> int:
        return sum(math.prod(self.shape(key)) for key in self.keys)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise GsqflowError(f"{path} is not a readable safetensors file: {error}") from error
