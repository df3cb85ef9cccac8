"""The way to the kernels in cpu_kernels.py."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

_ALLOWED = ContextVar("cpu_kernels", default=True)


@contextmanager
def without_cpu_kernels() -> Iterator[None]:
    """Have a CPU take the plain path, as a GPU does without Triton."""
    token = _ALLOWED.set(False)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


def cpu_kernels(values: Tensor, fused: bool) -> ModuleType | None:
    """Return the kernels, unless Triton's or a GPU do the work. They are slow to import."""
    is_wanted = values.is_cpu and not fused and _ALLOWED.get()
    return import_module("gsqflow.formats.cpu_kernels") if is_wanted else None


def as_array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().contiguous().numpy()
