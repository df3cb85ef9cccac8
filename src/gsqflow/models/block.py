"""One loaded transformer block, callable on its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# What the model passes to a block besides its hidden states.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Each distinct input, under the names of the linears that read it.
Inputs = dict[tuple[str, ...], Tensor]


class Reached(Exception):
    """Ends a forward pass that has come as far as was asked."""


def find_linears(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: child for name, child in module.named_modules() if isinstance(child, nn.Linear)}


class Block:
    def __init__(self, module: nn.Module, arguments: Callable[[torch.Size], Arguments]) -> None:
        self.module = module
        self.linears = find_linears(module)
        self._arguments = arguments

    @property
    def norms(self) -> dict[str, Tensor]:
        """The gains of the normalization layers: every `weight` with one dimension."""
        return {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter.ndim == 1 and name.endswith(".weight")
        }

    def __call__(self, hidden: Tensor, parameters: dict[str, Tensor] | None = None) -> Tensor:
        """Run the block, with `parameters` standing in for those of the same names."""
        args, kwargs = self._arguments(hidden.shape)
        output = torch.func.functional_call(self.module, parameters or {}, (hidden, *args), kwargs)
        return output.float()

    def trace(self, hidden: Tensor) -> tuple[Tensor, Inputs]:
        """Run the block, and also return its linears' inputs."""
        with self._recording(stop_early=False) as inputs:
            output = self(hidden)
        return output, inputs

    def inputs(self, hidden: Tensor) -> Inputs:
        """Return the linears' inputs, without running the last linear."""
        with self._recording(stop_early=True) as inputs, suppress(Reached):
            self(hidden)
        return inputs

    @contextmanager
    def _recording(self, stop_early: bool) -> Iterator[Inputs]:
        inputs: Inputs = {}

        def note(name: str, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
            readers = next((names for names, seen in inputs.items() if seen is args[0]), ())
            inputs.pop(readers, None)
            inputs[*readers, name] = args[0]
            if stop_early and sum(map(len, inputs)) == len(self.linears):
                raise Reached

        hooks = [
            linear.register_forward_pre_hook(partial(note, name))
            for name, linear in self.linears.items()
        ]
        try:
            yield inputs
        finally:
            for hook in hooks:
                hook.remove()
