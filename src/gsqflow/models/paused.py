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

TOLERANCE = 0.02  # of a linear's output, for it to count as added to the residual stream


@dataclass(frozen=True)
class Wiring:
    """How a block's linears are connected."""

    shared_inputs: list[tuple[str, ...]]  # the readers of each input, in the order of first use
    factors: dict[str, float]  # with which these linears' outputs are added to the residual stream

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
            factors = {
                name: factor
                for name, *others in inputs
                if not others and (factor := _factor(block, name, example, silent.hidden))
            }
        return cls(sorted(inputs, key=lambda readers: order.index(readers[0])), factors)


def _factor(block: Block, name: str, example: States, silent: Tensor) -> float | None:
    """Return the number that multiplies a linear's output on its way to the block's, if any."""
    linear = block.linears[name]
    if linear.out_features != silent.shape[-1]:
        return None
    # The probe's tokens differ in length, so that a norm doesn't pass for a factor.
    ramp = torch.arange(silent.numel(), device=silent.device, dtype=torch.float32)
    probe = ramp.sin() * (1 + 4 * ramp / len(ramp))
    with forwarding(linear, lambda inputs: probe.view(*inputs.shape[:-1], -1).clone()):
        change = (block(example).hidden - silent).flatten()
    factor = (change * probe).sum() / probe.square().sum()
    fits = (change - factor * probe).norm() < TOLERANCE * change.norm()
    return float(factor) if fits else None


class PausedPass:
    """One batch on its way through a block, which uses the weights that it has at each moment.

    The block's own `forward` runs as a coroutine, so no family's code is repeated here.
    """

    def __init__(self, block: Block, states: States, factors: Mapping[str, float]) -> None:
        self._block, self._states, self._factors = block, states, factors
        self._coroutine = greenlet(partial(block.forward, states))
        self.residual = states.hidden  # with all that the linears of `factors` have added so far

    def until(self, linear: str) -> Tensor:
        """Go on until this linear is about to run, and return its input."""
        caller = getcurrent()

        def pause(_module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
            caller.switch(args[0])

        with self._block.linears[linear].register_forward_pre_hook(pause), ExitStack() as hooks:
            for name, factor in self._factors.items():
                note = partial(self._add_output, factor)
                hooks.enter_context(self._block.linears[name].register_forward_hook(note))
            with self._block.running(self._states):
                return self._coroutine.switch()

    def finish(self) -> States:
        with self._block.running(self._states):
            return self._coroutine.switch()

    def close(self) -> None:
        """Free what an unfinished pass holds."""
        self._coroutine.throw()

    def _add_output(self, factor: float, _module: object, _args: object, output: Tensor) -> None:
        self.residual = self.residual.add(output.reshape(self.residual.shape), alpha=factor)
