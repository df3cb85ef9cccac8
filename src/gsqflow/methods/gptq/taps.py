"""Looking at one input of a block's linears, and at the residual stream that they add to."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from gsqflow.models.block import Block
from gsqflow.models.states import States

TOLERANCE = 0.02  # of a linear's output, for it to count as added unchanged


@dataclass(frozen=True)
class Tap:
    block: Block
    readers: tuple[str, ...]
    later: tuple[str, ...]  # the linears that run after them
    adds_to_stream: bool = False

    @classmethod
    def all_of(cls, block: Block, example: States) -> list[Self]:
        """Return a tap for each distinct input, in the order in which the block reads them."""
        groups = list(block.inputs(example))
        taps = [
            cls(block, readers, tuple(name for later in groups[n + 1 :] for name in later))
            for n, readers in enumerate(groups)
        ]
        return [replace(tap, adds_to_stream=tap._is_added(example)) for tap in taps]

    def __call__(self, states: States) -> tuple[Tensor, Tensor | None]:
        """Return the input and, if the reader adds to the residual stream, that stream."""
        if not self.adds_to_stream:
            return self.block.inputs(states, self.readers)[self.readers], None
        return self._with_stream(states)

    def _with_stream(self, states: States) -> tuple[Tensor, Tensor]:
        with self.block.silencing([*self.readers, *self.later]):
            outputs, inputs = self.block.trace(states)
        return inputs[self.readers], outputs.hidden

    def _is_added(self, example: States) -> bool:
        """Try whether the output is added unchanged. Some families put a norm or factor first."""
        linear, *others = (self.block.linears[name] for name in self.readers)
        if others or linear.out_features != example.hidden.shape[-1]:
            return False
        inputs, before = self._with_stream(example)
        with self.block.silencing(self.later):
            change = self.block(example).hidden - before
        output = linear(inputs).reshape(change.shape)
        return bool((change - output).norm() < TOLERANCE * output.norm())
