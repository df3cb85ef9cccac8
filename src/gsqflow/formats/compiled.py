"""The way to the kernels in cpu_kernels.py."""

from importlib import import_module
from types import ModuleType
from typing import Any

from numpy.typing import NDArray
from torch import Tensor


def cpu_kernels(values: Tensor, fused: bool) -> ModuleType | None:
    """Return the kernels, unless Triton's or a GPU do the work. They are slow to import."""
    return import_module("gsqflow.formats.cpu_kernels") if values.is_cpu and not fused else None


def as_array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().contiguous().numpy()
