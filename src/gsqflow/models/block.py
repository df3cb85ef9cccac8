"""One loaded transformer block, callable on its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# What the model passes to a block besides its hidden states.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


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

    def trace(self, hidden: Tensor) -> tuple[Tensor, dict[tuple[str, ...], Tensor]]:
        """Run the block, and also return each distinct input under the linears that read it."""
        readers: dict[int, tuple[Tensor, list[str]]] = {}

        def note(name: str, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
            readers.setdefault(id(args[0]), (args[0], []))[1].append(name)

        hooks = [
            linear.register_forward_pre_hook(partial(note, name))
            for name, linear in self.linears.items()
        ]
        try:
            output = self(hidden)
        finally:
            for hook in hooks:
                hook.remove()
        return output, {tuple(names): tensor for tensor, names in readers.values()}
