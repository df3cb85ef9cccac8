"""The passes over a layer's inputs that give GPTQ its statistics.

`fixed` holds the parameters that the quantized stream already meets in place of the block's own.
"""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.activations.sets import ActivationSet, StateStream, targets_array
from gsqflow.activations.shares import Shares, larger_sizes, shares_at
from gsqflow.activations.statistics import BlockStatistics, named_statistics
from gsqflow.config.recipe import Hessian
from gsqflow.device import block_precision, free_bytes, matmul_type, portions
from gsqflow.models.block import Block, Parameters
from gsqflow.models.column_scales import ColumnScales
from gsqflow.models.paused import PausedPass, Wiring
from gsqflow.models.states import States
from gsqflow.portions import SOLVING_RESERVE
from gsqflow.training.runtime import Report


@torch.no_grad()
def joint_statistics(
    block: Block,
    linears: Collection[str],
    activations: ActivationSet,
    fixed: Parameters,
    settings: Hessian,
    shares: Shares,
    report: Report,
) -> BlockStatistics:
    """Take one pass for all inputs. The original's outputs fall out of it, and become targets."""
    original, quantized = activations.original, activations.quantized
    statistics = BlockStatistics(linears, original.device, settings.weighted, shares)
    every = range(original.shape[0])
    clean = original.batches(every, block.layer)
    behind = quantized.batches(every, block.layer)
    with block_precision(original.device):
        weights = block.cast({})
        fixed = block.cast(weights | fixed) if fixed else {}
    with activations.writing_targets(targets_array(block)) as targets, block.holding(weights):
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
                statistics.add(inputs, drifted, sequences, used)
            del outputs, inputs, drifted  # or they would last through the next pass
            report(sequences[-1] + 1, original.shape[0])
    return statistics


class LockStep:
    """Takes both streams through a block once, with a pause before each distinct input.

    While they wait, the caller solves the linears that read it, and `substitute`s the result.
    """

    def __init__(
        self,
        block: Block,
        activations: ActivationSet,
        fixed: Parameters,
        scales: ColumnScales,
        settings: Hessian,
        shares: Shares,
        shrinkage: float,
        with_original: bool,
        report: Report,
    ) -> None:
        """Unless `with_original`, that stream stays where it is, and there is no drift."""
        self._block, self._activations, self._report = block, activations, report
        self._settings, self._shares, self._shrinkage = settings, shares, shrinkage
        original = activations.original
        self._device, self._batches = original.device, original.passes()
        self._used = [batch for batch in self._batches if batch[0] < settings.sequences]
        with block_precision(self._device):
            self.wiring = Wiring.of(block, original.read_states([0], block.layer))
            weights = block.cast({})
            fixed = block.cast(weights | fixed | {n: g.float() for n, g in scales.gains.items()})
        self._columns = scales.columns
        kept = min(len(self._used), _pausable_batches(block, original))
        adding = self.wiring.adding if with_original else {}
        self._clean = _StreamPasses(block, original, weights, adding, kept)
        self._drifted = _StreamPasses(block, activations.quantized, fixed, adding, kept)
        self._with_original = with_original
        self._steps_done = 0

    def statistics(self, linear: str) -> dict[str, Tensor]:
        """Go on to this linear's input, and return its statistics."""
        width = self._block.linears[linear].in_features
        sums = InputStatistics(width, self._device, self._settings.weighted, self._shrinkage)
        # At a later reader, the pass might be beyond linears that have yet to be solved.
        first = next(readers[0] for readers in self.wiring.shared_inputs if linear in readers)
        originals = self._clean.inputs(first, self._used)
        inputs = self._drifted.inputs(first, self._used)
        for batch, (drifted, behind) in zip(self._used, inputs, strict=True):
            used, shape = self._settings.sequences - batch[0], (len(batch), -1, width)
            if linear in self._columns:  # statistics are of the inputs as the original has them
                drifted = drifted * self._columns[linear]
            clean = lag = None
            if self._with_original:
                clean, stream = next(originals)
                clean = clean.reshape(shape)[:used]
                if factor := self.wiring.adding.get(linear):
                    # An attention sink's error is small for its size, and would swamp the others'.
                    divisor = factor * larger_sizes(behind[:used], stream[:used]).unsqueeze(-1)
                    lag = (stream[:used] - behind[:used]) / divisor
            shares = shares_at(self._shares, first, batch[:used])
            sums.add(drifted.reshape(shape)[:used], clean, shares, lag)
            self._count_step()
        originals.close()
        return named_statistics(sums, linear, self._block.layer)

    def substitute(self, parameters: Parameters) -> None:
        """Have the quantized stream meet these parameters from now on."""
        with block_precision(self._device):
            self._drifted.parameters = self._block.cast(self._drifted.parameters | parameters)

    def write_targets(self) -> None:
        """Take the original stream to the block's end, unless some job has."""
        with self._activations.writing_targets(targets_array(self._block)) as targets:
            if targets:
                self._write(self._clean, targets, self._activations.targets_name)

    def write_outputs(self, digest: str) -> None:
        """Take the quantized stream to the block's end. `digest` names the weights that it met."""
        with self._activations.writing_solved(digest) as outputs:
            self._write(self._drifted, outputs, self._activations.outputs_name)

    def close(self) -> None:
        for paused in (*self._clean.kept, *self._drifted.kept):
            paused.close()

    def _write(self, passes: "_StreamPasses", stream: StateStream, name: str) -> None:
        for batch, states in zip(self._batches, passes.outputs(self._batches), strict=True):
            stream.write_states(batch, states, name)
            self._count_step()

    def _count_step(self) -> None:
        self._steps_done += 1
        steps = len(self.wiring.shared_inputs) * len(self._used) + len(self._batches)
        self._report(min(self._steps_done, steps), steps)


class _StreamPasses:
    """One stream's batches. The first `room` stay paused, and any others start over each time."""

    def __init__(
        self,
        block: Block,
        stream: StateStream,
        parameters: Parameters,
        adding: Mapping[str, float],
        room: int,
    ) -> None:
        self._block, self._stream, self._adding, self._room = block, stream, adding, room
        self.parameters = parameters
        self.kept: list[PausedPass] = []

    def inputs(self, linear: str, batches: list[Sequence[int]]) -> Generator[tuple[Tensor, Tensor]]:
        """Yield each batch's input to the linear, and its residual stream at that point."""
        for paused in self._passes(batches):
            with self._computing():
                inputs = paused.until(linear)
            yield inputs, paused.residual

    def outputs(self, batches: list[Sequence[int]]) -> Iterator[States]:
        for paused in self._passes(batches):
            with self._computing():
                outputs = paused.finish()
            yield outputs

    def _passes(self, batches: list[Sequence[int]]) -> Iterator[PausedPass]:
        others = list(chain.from_iterable(batches[len(self.kept) :]))
        yield from list(self.kept)
        for states in self._stream.batches(others, self._block.layer):
            paused = PausedPass(self._block, states, self._adding)
            if len(self.kept) < self._room:
                self.kept.append(paused)
                yield paused
            else:
                with closing(paused):
                    yield paused

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with block_precision(self._stream.device), self._block.holding(self.parameters):
            yield


def _pausable_batches(block: Block, stream: StateStream) -> int:
    """Return how many batches of each stream may wait in memory. That changes only the speed."""
    device, (_, length, *_, width) = stream.device, stream.shape
    widest = max(linear.in_features for linear in block.linears.values())
    largest = max(weight.numel() for weight in block.weights.values())
    spare = free_bytes(device) - SOLVING_RESERVE * (widest**2 + largest)
    room = min(portions(device).round, spare // 4)  # for each stream
    # A few float32 copies of the hidden states, and the inside of an MLP.
    token = 4 * 4 * width + 3 * matmul_type(device).itemsize * widest
    return max(0, room // (token * length * len(stream.passes()[0])))
