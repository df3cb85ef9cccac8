"""Each token's Fisher information at every linear's input and at every block's output.

With `g` the probe's gradient by a linear's output, an error `E` in its matrix adds `(g E x)² / 2`
to the KL. So a token matters in proportion to `‖g‖²·‖x‖²`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.activations.shares import BLOCK_OUTPUT, as_shares, relative_sizes
from gsqflow.errors import GsqflowError
from gsqflow.methods.fisher.probe import Call, Probe, distinct_inputs
from gsqflow.methods.fisher.routed import DifferentiableExperts
from gsqflow.models.block_model import BlockModel
from gsqflow.training.runtime import Report


@dataclass
class Information:
    """Collects it over rounds of windows. The way forward also gives the head's Hessian."""

    model: BlockModel
    stored_type: torch.dtype  # of the layers' inputs
    head: InputStatistics = field(init=False)
    # By layer and place, the `[windows, tokens]` of each batch.
    _batches: defaultdict[int, defaultdict[str, list[Tensor]]] = field(init=False)

    def __post_init__(self) -> None:
        self.head = InputStatistics(self.model.width, self.model.device)
        self._batches = defaultdict(lambda: defaultdict(list))

    def add(self, tokens: Tensor, seed: int, folder: Path, report: Report) -> None:
        """Take some windows through the model and back. The layers' inputs wait in `folder`."""
        model, count = self.model, len(self.model.blocks)
        probe, output_sizes = Probe(model, tokens, folder, self.stored_type), []
        for layer in range(count):
            probe.forward(layer)
            output_sizes.append([relative_sizes(states.hidden) for states in probe.batches])
            report(layer + 1, 3 * count)

        with model.head():
            for states in probe.batches:
                self.head.add(model.head_inputs(states.hidden), None)
            for _ in probe.back_through_head(seed):
                pass

        for layer in reversed(range(count)):
            for sizes, gradient in zip(output_sizes.pop(), probe.gradients, strict=True):
                self._note(layer, BLOCK_OUTPUT, sizes * _squared_lengths(gradient.hidden))
            windows = [len(gradient.hidden) for gradient in probe.gradients]
            with model.block(layer) as block:
                routed = DifferentiableExperts(block.experts) if block.experts else None
                for size, calls in zip(windows, probe.back_through(block, routed), strict=True):
                    for place, information in _at_inputs(calls, size):
                        self._note(layer, place, information)
                    calls.clear()  # which frees them before the next batch
            report(3 * count - 2 * layer, 3 * count)

    def shares(self, layer: int) -> dict[str, Tensor]:
        by_place = {
            place: torch.cat(parts).float() for place, parts in self._batches[layer].items()
        }
        if not all(information.isfinite().all() for information in by_place.values()):
            raise GsqflowError(f"The gradients in layer {layer} hold NaN or infinite values.")
        return {place: as_shares(information).bfloat16() for place, information in by_place.items()}

    def _note(self, layer: int, place: str, information: Tensor) -> None:
        self._batches[layer][place].append(information.bfloat16().cpu())


def _at_inputs(calls: list[Call], windows: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the first reader of each distinct input, and the information of all its readers."""
    for readers in distinct_inputs(calls):
        inputs = readers[0].inputs
        sizes = relative_sizes(inputs.reshape(windows, -1, inputs.shape[-1]))
        squares = (_squared_lengths(c.gradient) for c in readers if c.gradient is not None)
        yield readers[0].name, sizes * sum(each.view_as(sizes) for each in squares)


def _squared_lengths(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).square()
