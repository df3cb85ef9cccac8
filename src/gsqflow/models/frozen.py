"""A part of a block that training can't affect, so that its output is needed only once."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from gsqflow.device import matmul_type
from gsqflow.models.block import Block, Parameters, Reached, hidden_of
from gsqflow.models.patching import forwarding
from gsqflow.models.states import States

_OUTPUT = "frozen_output"


class FrozenPart:
    def __init__(self, block: Block, name: str) -> None:
        self._block, self.name = block, name
        self._module = block.module.get_submodule(name)
        self.norms: set[str] = set()  # that run before it ends, and so must stay as they are
        self._rest: tuple[None, ...] | None = None  # what follows in its output, if that is a tuple

    @classmethod
    def find(cls, block: Block, trained: Collection[str], example: States) -> Self | None:
        """Return the part with the block's first linear, if none of its linears is trained."""
        if all(name in trained for name in block.linears):
            return None
        first = next(iter(block.inputs(example)))[0]
        part = cls(block, first.partition(".")[0])
        if any(map(part.holds, trained)):
            return None
        with ExitStack() as hooks:
            for name in block.norms:
                norm = block.module.get_submodule(name.removesuffix(".weight"))
                hooks.enter_context(
                    norm.register_forward_hook(lambda *_, n=name: part.norms.add(n))
                )
            output = part.output(example)
        return part if output.shape == example.hidden.shape else None

    def holds(self, name: str) -> bool:
        return name.partition(".")[0] == self.name

    def output(self, states: States) -> Tensor:
        outputs = []

        def record(_module: nn.Module, _args: Any, output: Any) -> None:
            self._rest = (None,) * (len(output) - 1) if isinstance(output, tuple) else None
            outputs.append(hidden_of(output))
            raise Reached

        with self._module.register_forward_hook(record), suppress(Reached):
            self._block(states)
        return outputs[0]

    def run_rest(self, states: States, parameters: Parameters, output: Tensor) -> Tensor:
        """Run the block with `output` in this part's place."""
        parameters = {name: tensor for name, tensor in parameters.items() if name not in self.norms}
        # Passed as a parameter, so that a compiled block takes it for an input.
        parameters[f"{self.name}.{_OUTPUT}"] = output.to(matmul_type(output.device))
        self._module.register_buffer(_OUTPUT, torch.empty(0), persistent=False)
        try:
            with forwarding(self._module, self._stand_in):
                return self._block(states, parameters).hidden
        finally:
            delattr(self._module, _OUTPUT)

    def _stand_in(self, *_: Any, **__: Any) -> Any:
        output = getattr(self._module, _OUTPUT)
        return output if self._rest is None else (output, *self._rest)
