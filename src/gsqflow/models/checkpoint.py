"""Lazy access to the tensors of a model folder, dense or exported by us."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.planning.sources import weight_files
from gsqflow.quant.packing import PACKED, PACKED_PARTS, unpack_weight

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint:
    """A packed linear appears as a plain `weight`, dequantized when it is read."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        self._headers: dict[str, tuple[str, list[int]]] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(key)
                    self._files[key] = path
                    self._headers[key] = tensor.get_dtype(), tensor.get_shape()
        self.keys = [key for key in self._files if not key.endswith(PACKED_PARTS)] + [
            key.removesuffix(PACKED) + "weight" for key in self._files if key.endswith(PACKED)
        ]

    def read(self, key: str) -> Tensor:
        if key not in self._files:
            stem = key.removesuffix("weight")
            return unpack_weight(
                {part: self.read(stem + part) for part in PACKED_PARTS}
            ).dequantize()
        # Opened for each read: a mapping that stayed open would keep every page read resident.
        with _open(self._files[key]) as file:
            return file.get_tensor(key)

    def dtype(self, key: str) -> torch.dtype:
        name = self._headers[key][0]
        if name not in FLOAT_TYPES:
            raise GsqflowError(f"{key} is stored as {name}; only bf16, fp16 and fp32 can be read.")
        return FLOAT_TYPES[name]

    def element_count(self) -> int:
        return sum(math.prod(shape) for _, shape in self._headers.values())


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise GsqflowError(f"{path} is not a readable safetensors file: {error}") from error
