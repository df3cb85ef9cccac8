"""From a linear's settings, or from a GGUF type, to its `WeightFormat`."""

from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor

from gsqflow.formats.affine import Affine
from gsqflow.formats.base import CodeFormat, GgufFormat, WeightFormat, library_dequantize
from gsqflow.formats.binary_factors import BinaryFactors
from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Grid, UniformGrid
from gsqflow.formats.table import TYPE_NAMES, TYPES
from gsqflow.formats.uniform import Uniform
from gsqflow.formats.widths import Width

FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}  # by GGUF's numbers


class Scheme(Protocol):
    """What the config's `quant` section says of one linear."""

    @property
    def bits(self) -> Width: ...

    @property
    def format(self) -> str | None: ...

    @property
    def scales(self) -> str: ...

    @property
    def scale_type(self) -> str: ...

    @property
    def is_factored(self) -> bool: ...

    def group_within(self, inputs: int) -> int: ...


def weight_format(scheme: Scheme, inputs: int) -> WeightFormat[Any]:
    return BinaryFactors() if scheme.is_factored else code_format(scheme, inputs)


def code_format(scheme: Scheme, inputs: int, dtype: torch.dtype = torch.float32) -> CodeFormat:
    """Return the scheme's format. The model's `dtype` matters only for new scales."""
    if scheme.format:
        return gguf_format(scheme.format)
    dtype = torch.float16 if scheme.scale_type == "float16" else dtype
    grid, size = UniformGrid(scheme.bits), scheme.group_within(inputs)
    kind = Affine if scheme.scales == "affine" else Uniform
    return kind(grid, size, dtype, scheme.scales == "signed")


def code_grid(scheme: Scheme) -> Grid:
    return gguf_format(scheme.format).grid if scheme.format else UniformGrid(scheme.bits)


def gguf_format(name: str) -> GgufFormat:
    module, _, class_name = TYPES[name].implementation.rpartition(".")
    kind: type[GgufFormat] = getattr(import_module(f"{__package__}.{module}"), class_name)
    grid = kind.own_grid() or UniformGrid(TYPES[name].bits)
    return kind(grid, TYPES[name].block, torch.float16, gguf_type=TYPES[name])


def dequantize_gguf(data: Tensor, type_number: int) -> Tensor:
    """Return the float32 weights of `[rows, bytes]` of any type, ours or not."""
    if type_number in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[type_number]).float()
    if type_number not in TYPE_NAMES:
        return library_dequantize(data, type_number)
    # Our own decoding is several times as quick as the library's.
    kind = gguf_format(TYPE_NAMES[type_number])
    weights = torch.empty(len(data), data.shape[1] // kind.gguf_type.size * kind.gguf_type.block)
    for rows in cache_sized(len(data), data.device, weights.shape[1] // 4):
        weights[rows] = kind.decode(data[rows]).dequantize()
    return weights
