"""Changing a module for the time being."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn


def forwarding(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[object]:
    return patch.object(module, "forward", forward)


@contextmanager
def with_parameters(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put the tensors, frozen, in place of the parameters of the same names."""
    originals = {name: module.get_parameter(name) for name in tensors}
    try:
        for name, tensor in tensors.items():
            set_parameter(module, name, nn.Parameter(tensor, requires_grad=False))
        yield
    finally:
        for name, parameter in originals.items():
            set_parameter(module, name, parameter)


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, parameter)
