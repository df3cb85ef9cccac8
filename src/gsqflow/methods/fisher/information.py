"""Each token's Fisher information at every linear's input and at every block's output.

With `g` the probe's gradient by a linear's output, an error `E` in its matrix adds `(g E x)² / 2`
to the KL. So a token matters in proportion to `‖g‖²·‖x‖²`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.activations.outputs import output_costs, output_moments
from gsqflow.activations.power import EPSILON
from gsqflow.activations.shares import BLOCK_OUTPUT, FISHER_FRACTION, as_shares, relative_sizes
from gsqflow.activations.statistics import is_finite
from gsqflow.config.schema import HEAD
from gsqflow.device import passes
from gsqflow.errors import GsqflowError
from gsqflow.methods.fisher.probe import Call, Probe, distinct_inputs
from gsqflow.methods.fisher.routed import DifferentiableExperts
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.training.runtime import Report

INPUTS = "inputs"


class Information:
    """Collects it over rounds of windows, with the outputs' costs and the head's Hessian.

    It is `Resumable`, with a window as its step.
    """

    def __init__(
        self, model: BlockModel, windows: int, training: int, stored_type: torch.dtype
    ) -> None:
        """Windows after the `training` ones are held out: they get shares, and enter no sum.

        `stored_type` is that of the layers' inputs.
        """
        self._model, self._stored_type = model, stored_type
        self.steps, self.steps_done, self._training = windows, 0, training
        # On the host, by `LAYER/PLACE`. Each token's information is `[windows, tokens]`.
        self._by_token: dict[str, Tensor] = {}
        # By `LAYER/LINEAR` for the moments of the outputs, by `INPUTS/LAYER/LINEAR`, and by `HEAD`.
        self._sums: dict[str, Tensor] = {}

    def add(self, tokens: Tensor, seed: int, folder: Path, report: Report) -> None:
        """Take a round through the model and back. The layers' inputs wait in `folder`."""
        model, count = self._model, len(self._model.blocks)
        probe, output_sizes = Probe(model, tokens, folder, self._stored_type), []
        done, total = 3 * count * self.steps_done, 3 * count * self.steps
        numbers = range(self.steps_done, self.steps_done + len(tokens))
        batches = passes(numbers, tokens.shape[1], model.device)
        used = [sum(window < self._training for window in batch) for batch in batches]
        for layer in range(count):
            probe.forward(layer)
            output_sizes.append([relative_sizes(states.hidden) for states in probe.batches])
            report(done := done + len(tokens), total)

        with model.head():
            head = InputStatistics(model.width, model.device)
            for states, taken in zip(probe.batches, used, strict=True):
                if taken:
                    head.add(model.head_inputs(states.hidden[:taken]), None)
            if head.tokens:
                _add_up(self._sums, {HEAD: (head.hessian * head.tokens).cpu()})
            del head
            for _ in probe.back_through_head(seed):
                pass

        for layer in reversed(range(count)):
            for sizes, gradient in zip(output_sizes.pop(), probe.gradients, strict=True):
                self._append(layer, BLOCK_OUTPUT, sizes * _squared_lengths(gradient.hidden))
            with model.block(layer) as block:
                self._go_back_through(block, probe, used)
            report(done := done + 2 * len(tokens), total)
        self.steps_done += len(tokens)

    def head_hessian(self) -> Tensor:
        if not is_finite(self._sums[HEAD]):
            raise GsqflowError("The Hessian of the head holds NaN or infinite values.")
        return self._sums[HEAD] / self._tokens

    def shares(self, layer: int) -> dict[str, Tensor]:
        by_place = _within(self._by_token, f"{layer}/")
        if not all(map(is_finite, by_place.values())):
            raise GsqflowError(f"The gradients in layer {layer} hold NaN or infinite values.")
        return {place: as_shares(each.float()).bfloat16() for place, each in by_place.items()}

    def output_costs(self, layer: int) -> dict[str, Tensor]:
        moments = _within(self._sums, f"{layer}/")
        costs = {linear: output_costs(sums, self._tokens) for linear, sums in moments.items()}
        return {linear: bands for linear, bands in costs.items() if bands is not None}

    def input_squares(self, layer: int) -> dict[str, Tensor]:
        """Return the diagonal that each input's Hessian has under the shares, up to a factor."""
        squares = {}
        for linear, sums in _within(self._sums, f"{INPUTS}/{layer}/").items():
            even, informed = (each / each.mean().clamp_min(EPSILON**2) for each in sums)
            squares[linear] = torch.lerp(even, informed, FISHER_FRACTION)
        return squares

    def gather(self) -> dict[str, Tensor]:
        state = {f"by_token/{key}": tensor for key, tensor in self._by_token.items()}
        state |= {f"sums/{key}": tensor for key, tensor in self._sums.items()}
        return state | {"steps_done": torch.tensor(self.steps_done)}

    def own_parts(self) -> dict[str, Tensor]:
        return {}

    def restore(self, saved: Mapping[str, Tensor], parts: Sequence[Mapping[str, Tensor]]) -> None:
        self._by_token, self._sums = _within(saved, "by_token/"), _within(saved, "sums/")
        self.steps_done = int(saved["steps_done"])

    @property
    def _tokens(self) -> int:
        return self._by_token[f"0/{BLOCK_OUTPUT}"][: self._training].numel()

    def _go_back_through(self, block: Block, probe: Probe, used: list[int]) -> None:
        """`used` says how many of each batch's windows aren't held out."""
        windows = [len(gradient.hidden) for gradient in probe.gradients]
        routed = DifferentiableExperts(block.experts) if block.experts else None
        layer, moments = block.layer, dict[str, Tensor]()
        for count, taken, calls in zip(
            windows, used, probe.back_through(block, routed), strict=True
        ):
            for readers in distinct_inputs(calls):
                information, squares = _at_input(readers, count, taken)
                self._append(layer, readers[0].name, information)
                _add_up(moments, {f"{INPUTS}/{layer}/{readers[0].name}": squares})
                del readers
            while calls:  # which frees them before the next batch
                if (call := calls.pop()).gradient is not None and taken:
                    both = (_by_window(x, count)[:taken] for x in (call.inputs, call.gradient))
                    _add_up(moments, {f"{layer}/{call.name}": output_moments(*both)})
        _add_up(self._sums, {key: sums.cpu() for key, sums in moments.items()})

    def _append(self, layer: int, place: str, information: Tensor) -> None:
        key, rows = f"{layer}/{place}", information.bfloat16().cpu()
        self._by_token[key] = torch.cat([self._by_token.get(key, rows[:0]), rows])


def _add_up(sums: dict[str, Tensor], terms: Mapping[str, Tensor]) -> None:
    """Leave the earlier tensors unchanged, since a checkpoint may still be writing them."""
    for key, term in terms.items():
        sums[key] = sums[key] + term if key in sums else term


def _within(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def _by_window(vectors: Tensor, windows: int) -> Tensor:
    """Some families flatten the windows before a linear."""
    return vectors.reshape(windows, -1, vectors.shape[-1])


def _at_input(readers: list[Call], windows: int, used: int) -> tuple[Tensor, Tensor]:
    """Return each token's information in all readers of one input, and that input's squares.

    Those are summed over the `used` windows: first with even shares, and then by information.
    """
    inputs = _by_window(readers[0].inputs, windows)
    sizes = relative_sizes(inputs)
    lengths = (_squared_lengths(c.gradient) for c in readers if c.gradient is not None)
    gradients = sum((each.view_as(sizes) for each in lengths), torch.zeros_like(sizes))
    weights = torch.stack([1 / sizes, gradients])[:, :used].flatten(1)
    squares = inputs[:used].flatten(0, 1).to(torch.float32, copy=True).square_()
    return sizes * gradients, weights @ squares


def _squared_lengths(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).square()
