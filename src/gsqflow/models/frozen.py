"""A part of a block that training can't affect, so that its output is needed only once."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from gsqflow.models.block import Block, Reached, forwarding, hidden_of
from gsqflow.models.states import States

_OUTPUT = "frozen_output"


class FrozenPart:
    """While it is `skipped`, its output is passed to the block as the parameter `output_name`."""

    def __init__(self, block: Block, name: str) -> None:
        self._block, self.name, self.output_name = block, name, f"{name}.{_OUTPUT}"
        self._module = block.module.get_submodule(name)
        self._rest: tuple[None, ...] | None = None  # what follows in its output, if that is a tuple

    @classmethod
    def find(cls, block: Block, trained: Collection[str], example: States) -> Self | None:
        """Return the part with the block's first linear, if none of its linears is trained."""
        if all(name in trained for name in block.linears):
            return None
        first = next(iter(block.inputs(example)))[0]
        part = cls(block, first.partition(".")[0])
        if any(map(part.holds, trained)) or part.output(example).shape != example.hidden.shape:
            return None
        return part

    def holds(self, name: str) -> bool:
        return name.partition(".")[0] == self.name

    def output(self, states: States) -> Tensor:
        outputs = []

        def note(_module: nn.Module, _args: Any, output: Any) -> None:
            self._rest = (None,) * (len(output) - 1) if isinstance(output, tuple) else None
            outputs.append(hidden_of(output))
            raise Reached

        with self._module.register_forward_hook(note), suppress(Reached):
            self._block(states)
        return outputs[0]

    @contextmanager
    def skipped(self) -> Iterator[None]:
        self._module.register_buffer(_OUTPUT, torch.empty(0), persistent=False)
        try:
            with forwarding(self._module, self._stand_in):
                yield
        finally:
            delattr(self._module, _OUTPUT)

    def _stand_in(self, *_: Any, **__: Any) -> Any:
        output = getattr(self._module, _OUTPUT)
        return output if self._rest is None else (output, *self._rest)
