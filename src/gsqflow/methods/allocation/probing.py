"""The whole model's KL with one group of a layer's linears quantized, for each width."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.activations.statistics import input_statistics
from gsqflow.config.recipe import Gptq, Quant
from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.scoring import divergences
from gsqflow.methods.gptq.layer import LayerSolver, code_formats
from gsqflow.models.block import Block, Parameters
from gsqflow.models.block_model import BlockModel
from gsqflow.models.states import States
from gsqflow.training.runtime import Runtime

Trial = tuple[str, int]  # a group, and its bits


@dataclass(frozen=True)
class Prober:
    model: BlockModel
    layer: int
    widths: Sequence[int]
    gptq: Gptq
    limit_outliers: bool
    runtime: Runtime

    @torch.no_grad()
    def measure(
        self, groups: Mapping[str, Mapping[str, Quant]], training: Tensor, held_out: Tensor
    ) -> dict[Trial, float]:
        """`groups` holds each group's linears. The Hessians come from the `training` windows."""
        model, device = self.model, self.model.device
        seen, unseen = map(model.embed_in_batches, (training, held_out))
        batches = seen + unseen
        with block_precision(device):
            model.advance(batches, range(self.layer))
        seen, unseen = batches[: len(seen)], batches[len(seen) :]

        trials: list[Trial] = []
        with model.block(self.layer) as block:
            batches = self._outputs(block, unseen, {})
            for trial, parameters in self._quantized(block, groups, seen):
                trials.append(trial)
                batches += self._outputs(block, unseen, parameters)
        for later in range(self.layer + 1, len(model.blocks)):
            with block_precision(device):
                model.advance(batches, range(later, later + 1))
            self.runtime.supervisor.report(later - self.layer, len(model.blocks) - self.layer)
        original, *changed = torch.cat([states.hidden for states in batches]).split(len(held_out))
        measured = dict(zip(trials, divergences(model, original, changed), strict=True))
        for (group, bits), kl in measured.items():
            if not math.isfinite(kl):
                raise GsqflowError(
                    f"With layer {self.layer}'s {group} at {bits} bits, the KL isn't finite."
                )
        return measured

    def _outputs(self, block: Block, inputs: list[States], changed: Parameters) -> list[States]:
        with block_precision(self.model.device):
            results = zip(inputs, block.run(inputs, changed), strict=True)
            return [states.after(self.layer, made) for states, made in results]

    def _quantized(
        self, block: Block, groups: Mapping[str, Mapping[str, Quant]], inputs: list[States]
    ) -> Iterator[tuple[Trial, Parameters]]:
        """Yield each group's weights as GPTQ leaves them at each width."""
        linears = [name for schemes in groups.values() for name in schemes]
        sums = input_statistics(block, linears, inputs, self.model.device, self.limit_outliers)
        statistics, weights = sums.tensors(self.layer), block.weights
        for group, schemes in groups.items():
            solvers = {bits: self._solver(block, schemes, bits) for bits in self.widths}
            parts = [
                (own, solvers[self.widths[0]].inverse_hessian(names, statistics))
                for names in sums.shared_inputs
                if (own := [name for name in names if name in schemes])
            ]
            for bits, solver in solvers.items():
                parameters: Parameters = {}
                for names, curvature in parts:
                    solved = solver.round({name: weights[name] for name in names}, curvature)
                    for name, result in solved.items():
                        parameters |= result.weight.parameters(name)
                yield (group, bits), parameters

    def _solver(self, block: Block, schemes: Mapping[str, Quant], bits: int) -> LayerSolver:
        at_width = {name: each.model_copy(update={"bits": bits}) for name, each in schemes.items()}
        formats = code_formats(self.model, block, at_width)
        return LayerSolver(block.weights, formats, self.gptq, self.runtime.fused)
