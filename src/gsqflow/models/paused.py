"""A pass through a block that pauses before a linear, and goes on once that has been quantized."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from gsqflow.models.block import Block
from gsqflow.models.patching import forwarding
from gsqflow.models.states import States

TOLERANCE = 0.02  # of a linear's output, for it to count as added


@dataclass(frozen=True)
class Wiring:
    """How a block's linears are connected."""

    shared_inputs: list[tuple[str, ...]]  # the readers of each input, in the order of first use
    adding: dict[str, float]  # the factors by which linears add to the residual stream

    @classmethod
    def of(cls, block: Block, example: States) -> Self:
        """Find that out with the linears silenced, which takes no matmuls."""
        order = []
        with block.silencing(block.linears), ExitStack() as hooks:
            for name, linear in block.linears.items():
                hooks.enter_context(
                    linear.register_forward_hook(lambda *_, n=name: order.append(n))
                )
            silent, inputs = block.trace(example)
            hooks.close()
            alone = (name for name, *others in inputs if not others)
            factors = {name: _added_by(block, name, example, silent.hidden) for name in alone}
        adding = {name: factor for name, factor in factors.items() if factor}
        return cls(sorted(inputs, key=lambda readers: order.index(readers[0])), adding)


def _added_by(block: Block, name: str, example: States, silent: Tensor) -> float:
    """Try by what factor its output is added, and return 0 if something else comes between."""
    linear = block.linears[name]
    if linear.out_features != silent.shape[-1]:
        return 0
    places = torch.arange(silent.numel(), device=silent.device, dtype=torch.float32)
    probe = places.sin() * (2 + 4 * places / len(places))  # a norm would flatten this slope
    with forwarding(linear, lambda inputs: probe.view(*inputs.shape[:-1], -1).clone()):
        change = (block(example).hidden - silent).flatten()
    factor = float((change * probe).sum() / probe.square().sum())
    return factor if (change - factor * probe).norm() < TOLERANCE * change.norm() else 0


class PausedPass:
    """One batch on its way through a block, which uses the weights that it has at each moment.

    The block's own `forward` runs as a coroutine, so no family's code is repeated here.
    """

    def __init__(self, block: Block, states: States, adding: Mapping[str, float]) -> None:
        self._block, self._states, self._adding = block, states, adding
        self._coroutine = greenlet(partial(block.forward, states))
        self.residual = states.hidden  # with all that the `adding` linears have added so far

    def until(self, linear: str) -> Tensor:
        """Go on until this linear is about to run, and return its input."""
        caller = getcurrent()

        def pause(_module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
            caller.switch(args[0])

        with self._block.linears[linear].register_forward_pre_hook(pause), ExitStack() as hooks:
            for name, factor in self._adding.items():
                add = partial(self._add, factor)
                hooks.enter_context(self._block.linears[name].register_forward_hook(add))
            with self._block.running(self._states):
                return self._coroutine.switch()

    def finish(self) -> States:
        with self._block.running(self._states):
            return self._coroutine.switch()

    def close(self) -> None:
        """Free what an unfinished pass holds."""
        self._coroutine.throw()

    def _add(self, factor: float, _module: object, _args: object, output: Tensor) -> None:
        self.residual = self.residual.add(output.reshape(self.residual.shape), alpha=factor)
