"""What every format costs every matrix, from what a probe shows on its way back."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from gsqflow.activations.outputs import cost_left
from gsqflow.activations.shares import Shares, shares_at
from gsqflow.config.groups import down_of
from gsqflow.config.schema import EMBEDDING, HEAD, PER_LAYER
from gsqflow.device import passes
from gsqflow.errors import GsqflowError
from gsqflow.formats.base import CodeFormat
from gsqflow.gguf.names import per_layer_parameter
from gsqflow.methods.allocation.lookups import lookup_gradients
from gsqflow.methods.allocation.rounding import Sample, format_costs
from gsqflow.methods.allocation.routed import RoutedSensitivity
from gsqflow.methods.allocation.sensitivity import BandHessians, Feedback, Sensitivity
from gsqflow.methods.fisher.probe import Probe, distinct_inputs
from gsqflow.methods.gptq.solver import Solver
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.training.runtime import Report

Costs = dict[str, float]  # the KL that each format adds, by its name
MEDIAN_FRACTION = 0.1  # of a module's cost is replaced by its median over the layers


@dataclass(frozen=True)
class Measurement:
    layers: dict[int, dict[str, Costs]]  # by module
    tables: dict[str, Costs]  # a tied one is the head


@dataclass(frozen=True)
class Measurer:
    model: BlockModel
    tokens: Tensor
    # Given the width of a row, and a divisor of it that a type's blocks must fit.
    formats_for: Callable[[int, int], Mapping[str, CodeFormat]]
    solver: Solver
    weighted: bool  # whether the Hessians are
    shares: Callable[[int], Shares]  # given a layer
    output_costs: Callable[[int], Mapping[str, Tensor]]  # likewise
    stored_type: torch.dtype  # of the layers' inputs
    seed: int
    report: Report

    def measure(self, table_keys: Mapping[str, str], folder: Path) -> Measurement:
        """The layers' inputs wait in `folder`."""
        model, count = self.model, len(self.model.blocks)
        probe = Probe(model, self.tokens, folder, self.stored_type)
        for layer in range(count):
            probe.forward(layer)
            self.report(layer + 1, 5 * count)

        head = self._sensitivity(model.checkpoint.shape(table_keys[HEAD]))
        bands = self._hessians(model.width)
        with model.head():
            for states in probe.batches:
                bands.add(model.head_inputs(states.hidden))
            for call, rows in probe.back_through_head(self.seed):
                assert call.gradient is not None
                head.add(call.inputs, call.gradient, rows)

        layers = {}
        for layer in reversed(range(count)):
            with model.block(layer) as block:
                layers[layer] = self._block_costs(block, probe)
            self.report(5 * count - 4 * layer, 5 * count)

        tables = self._table_costs(table_keys, head, bands, probe)
        return Measurement(_toward_medians(dict(sorted(layers.items()))), tables)

    def _block_costs(self, block: Block, probe: Probe) -> dict[str, Costs]:
        weights, experts, routed = block.weights, block.experts, None
        if experts:
            tokens, device = self.tokens.numel(), self.model.device
            routed = RoutedSensitivity(experts, tokens, device, self.weighted)
        sensitivities = {name: self._sensitivity(weight.shape) for name, weight in weights.items()}
        hessians: dict[tuple[str, ...], BandHessians] = {}  # by the linears that share an input
        shares = self.shares(block.layer)
        batches = passes(range(len(self.tokens)), self.tokens.shape[1], self.model.device)
        for windows, calls in zip(batches, probe.back_through(block, routed), strict=True):
            for readers in distinct_inputs(calls):
                names, width = tuple(call.name for call in readers), readers[0].inputs.shape[-1]
                if names not in hessians:
                    hessians[names] = self._hessians(width)
                inputs = readers[0].inputs.reshape(len(windows), -1, width)
                hessians[names].add(inputs, shares_at(shares, names[0], windows))
            while calls:  # which frees them before the next batch
                if (call := calls.pop()).gradient is not None:
                    sensitivities[call.name].add(call.inputs, call.gradient)

        samples = {}
        for names in list(hessians):
            feedback = hessians.pop(names).feedback(
                f"layer {block.layer}'s {names[0]}", self.solver
            )
            for name in names:
                rows = weights[name].__getitem__
                samples[name] = self._sample(sensitivities[name], rows, feedback)
        costs = self._costs({name: samples[name] for name in weights if name in samples})
        for name, bands in self.output_costs(block.layer).items():
            left = cost_left(bands, self.solver.settings.row_tiles)
            costs[name] = {choice: left * kl for choice, kl in costs[name].items()}
        if experts and routed:
            names = experts.local_name, down_of(experts.local_name)
            costs |= zip(names, self._expert_costs(routed), strict=True)
        return costs

    def _expert_costs(self, routed: RoutedSensitivity) -> list[Costs]:
        """Return the costs of the gate and up, and those of down."""
        samples = {}
        for stack, sensitivity in routed.sensitivities.items():
            feedback = routed.inputs[stack].feedback(f"the experts' {stack}", self.solver)
            samples[stack] = self._sample(sensitivity, partial(routed.read_rows, stack), feedback)
        return list(self._costs(samples, alike=True).values())

    def _table_costs(
        self, keys: Mapping[str, str], head: Sensitivity, bands: BandHessians, probe: Probe
    ) -> dict[str, Costs]:
        """The probe has come back to the first block's inputs."""
        feedback, is_tied = bands.feedback(keys[HEAD], self.solver), EMBEDDING not in keys
        samples = {HEAD: self._sample(head, partial(self._rows, keys[HEAD]), feedback)}
        model, keys = self.model, {EMBEDDING: keys[HEAD], **keys}
        parameters = {EMBEDDING: model.table_names[0]}
        if PER_LAYER in keys:
            parameters[PER_LAYER] = str(per_layer_parameter(model.source_keys))
        looked_up = {n: self._sensitivity(model.checkpoint.shape(keys[n])) for n in parameters}
        for name, *lookups in lookup_gradients(model, parameters, self.tokens, probe.gradients):
            looked_up[name].add_lookups(*lookups)
        for name, sensitivity in looked_up.items():
            own = feedback if is_tied and name == EMBEDDING else None
            samples[name] = self._sample(sensitivity, partial(self._rows, keys[name]), own)
        costs = self._costs(samples)
        if is_tied and (as_input := costs.pop(EMBEDDING, None)):
            costs[HEAD] = {name: kl + as_input[name] for name, kl in costs[HEAD].items()}
        return costs

    def _costs(self, samples: dict[str, Sample], alike: bool = False) -> dict[str, Costs]:
        """Return each matrix's costs. If they must be stored `alike`, formats must fit them all."""
        widths = {name: len(sample.prices) for name, sample in samples.items()}
        by_formats = defaultdict(list)
        for name, width in widths.items():
            fitting = math.gcd(*widths.values()) if alike else width
            by_formats[*self.formats_for(width, fitting).items()].append(name)
        costs: dict[str, Costs] = {name: {} for name in samples}
        for formats, names in by_formats.items():
            sums = format_costs([samples[name] for name in names], dict(formats), self.solver)
            for name, by_format in zip(names, sums, strict=True):
                if not all(map(math.isfinite, by_format.values())):
                    raise GsqflowError("The model's gradients hold NaN or infinite values.")
                costs[name] = {choice: kl / self.tokens.numel() for choice, kl in by_format.items()}
        return costs

    def _sensitivity(self, shape: Sequence[int]) -> Sensitivity:
        return Sensitivity(shape, self.tokens.numel(), self.model.device)

    def _hessians(self, width: int) -> BandHessians:
        return BandHessians(width, self.tokens.numel(), self.model.device, self.weighted)

    def _sample(
        self,
        sensitivity: Sensitivity,
        read_rows: Callable[[list[int]], Tensor],
        feedback: Feedback | None,
    ) -> Sample:
        return sensitivity.sample(read_rows, feedback, self.solver.settings.shrinkage)

    def _rows(self, key: str, rows: list[int]) -> Tensor:
        return torch.cat([self.model.read_rows(key, range(row, row + 1)) for row in rows])


def _toward_medians(layers: dict[int, dict[str, Costs]]) -> dict[int, dict[str, Costs]]:
    """Shrink costs toward their medians: other text may need a matrix that this hardly uses."""
    seen = defaultdict(list)
    for modules in layers.values():
        for module, costs in modules.items():
            for name, kl in costs.items():
                seen[module, name].append(kl)
    return {
        layer: {
            module: {
                name: kl + MEDIAN_FRACTION * (median(seen[module, name]) - kl)
                for name, kl in costs.items()
            }
            for module, costs in modules.items()
        }
        for layer, modules in layers.items()
    }
