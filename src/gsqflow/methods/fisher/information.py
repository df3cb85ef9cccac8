"""Each token's Fisher information at every linear's input and at every block's output.

With `g` the probe's gradient by a linear's output, an error `E` in its matrix adds `(g E x)² / 2`
to the KL. So a token matters in proportion to `‖g‖²·‖x‖²`.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.activations.outputs import OutputSketch
from gsqflow.activations.shares import BLOCK_OUTPUT, as_shares, relative_sizes
from gsqflow.errors import GsqflowError
from gsqflow.methods.fisher.probe import Call, Probe, distinct_inputs
from gsqflow.methods.fisher.routed import DifferentiableExperts
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.training.runtime import Report


class Information:
    """Collects it over rounds of windows, with the outputs' costs and the head's Hessian."""

    def __init__(self, model: BlockModel, stored_type: torch.dtype) -> None:
        """`stored_type` is that of the layers' inputs."""
        self.model, self.stored_type = model, stored_type
        self.head = InputStatistics(model.width, model.device)
        # For each layer and place, the `[windows, tokens]` of each batch.
        self._batches: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in model.blocks]
        self._sketches: list[dict[str, OutputSketch]] = [{} for _ in model.blocks]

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
            with model.block(layer) as block:
                self._go_back_through(block, probe)
            report(3 * count - 2 * layer, 3 * count)

    def shares(self, layer: int) -> dict[str, Tensor]:
        by_place = {
            place: torch.cat(parts).float() for place, parts in self._batches[layer].items()
        }
        if not all(information.isfinite().all() for information in by_place.values()):
            raise GsqflowError(f"The gradients in layer {layer} hold NaN or infinite values.")
        return {place: as_shares(information).bfloat16() for place, information in by_place.items()}

    def output_costs(self, layer: int) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, sketch in self._sketches[layer].items():
            if costs := sketch.costs():
                tensors |= costs.tensors(name)
        return tensors

    def _go_back_through(self, block: Block, probe: Probe) -> None:
        device, sketches = self.model.device, self._sketches[block.layer]
        for name, linear in block.linears.items():
            if name not in sketches:
                sketches[name] = OutputSketch(linear.out_features, device)
            sketches[name].move_to(device)
        windows = [len(gradient.hidden) for gradient in probe.gradients]
        routed = DifferentiableExperts(block.experts) if block.experts else None
        for count, calls in zip(windows, probe.back_through(block, routed), strict=True):
            for place, information in _at_inputs(calls, count):
                self._note(block.layer, place, information)
            while calls:  # which frees them before the next batch
                if (call := calls.pop()).gradient is not None:
                    sketches[call.name].add(call.inputs, call.gradient)
        for sketch in sketches.values():  # those of all layers would crowd a GPU
            sketch.move_to(torch.device("cpu"))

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
