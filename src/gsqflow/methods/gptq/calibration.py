"""The passes over a layer's inputs that give GPTQ its statistics.

`fixed` holds the parameters that the quantized stream already meets in place of the block's own.
"""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gsqflow.activations.sets import ActivationSet, targets_array
from gsqflow.activations.statistics import BlockStatistics
from gsqflow.config.recipe import Hessian
from gsqflow.device import block_precision
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.models.block import Block, Parameters
from gsqflow.models.states import States
from gsqflow.training.runtime import Report

TOLERANCE = 0.02  # of a linear's output, for it to count as added unchanged


@torch.no_grad()
def joint_statistics(
    block: Block,
    linears: Collection[str],
    activations: ActivationSet,
    fixed: Parameters,
    settings: Hessian,
    report: Report,
) -> BlockStatistics:
    """Take one pass for all inputs. The original's outputs fall out of it, and become targets."""
    original, quantized = activations.original, activations.quantized
    statistics = BlockStatistics(linears, original.device, settings.limit_outliers)
    every = range(original.shape[0])
    clean = original.batches(every, block.layer)
    behind = quantized.batches(every, block.layer)
    with (
        activations.writing_targets(targets_array(block)) as targets,
        targets.writing() if targets else nullcontext(),
    ):
        for sequences in original.passes():
            used = len([sequence for sequence in sequences if sequence < settings.sequences])
            if not used and targets is None:
                break
            with block_precision(original.device):
                outputs, inputs = block.trace(next(clean))
                drifted = None
                if used and (activations.streams_differ or fixed):
                    with block.holding(fixed):
                        drifted = block.inputs(next(behind))
            if targets is not None:
                targets.write_states(sequences, outputs, activations.targets_name)
            if used:
                statistics.add(inputs, drifted, len(sequences), used)
            del outputs, inputs, drifted  # or they would last through the next pass
            report(sequences[-1] + 1, original.shape[0])
    return statistics


@dataclass(frozen=True)
class Tap:
    """Looks at one input of a block's linears, and at the residual stream that they add to."""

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


@torch.no_grad()
def sequential_statistics(
    block: Block,
    solver: LayerSolver,
    activations: ActivationSet,
    fixed: Parameters,
    settings: Hessian,
    report: Report,
) -> list[BlockStatistics]:
    """Take a pass for each input, behind what GPTQ makes of the linears before it."""
    original, quantized, layer = activations.original, activations.quantized, block.layer
    taken, done, results = range(settings.sequences), dict(fixed), []
    passes = original.passes(taken)
    with block_precision(original.device):
        taps = Tap.all_of(block, original.read_states([0], layer))
    taps = [tap for tap in taps if solver.formats.keys() & tap.readers]
    for number, tap in enumerate(taps):
        sums = BlockStatistics(solver.formats, original.device, settings.limit_outliers)
        streams = original.batches(taken, layer), quantized.batches(taken, layer)
        for passed, sequences in enumerate(passes, 1):
            with block_precision(original.device):
                clean, stream = tap(next(streams[0]))
                with block.holding(done):
                    drifted, behind = tap(next(streams[1]))
            lag = None if stream is None or behind is None else stream - behind
            count = len(sequences)
            sums.add({tap.readers: clean}, {tap.readers: drifted}, count, count, lag)
            report(number * len(passes) + passed, len(taps) * len(passes))
        results.append(sums)
        if tap is not taps[-1]:
            solved, _ = solver.solve(sums.shared_inputs[0], sums.tensors(layer))
            for name, result in solved.items():
                done |= result.weight.parameters(name)
    return results
