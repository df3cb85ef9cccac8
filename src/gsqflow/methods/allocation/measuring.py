"""One pass through the model and one back, which give what every format costs every matrix."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from gsqflow.activations.hessian import InputStatistics
from gsqflow.activations.statistics import input_statistics
from gsqflow.config.schema import EMBEDDING, HEAD
from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.formats.base import CodeFormat
from gsqflow.methods.allocation.routed import RoutedSensitivity
from gsqflow.methods.allocation.sensitivity import Sensitivity
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether
from gsqflow.methods.gptq.solver import Solver
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.states import States, is_shared
from gsqflow.tensor_files import load_tensors, save_tensors
from gsqflow.training.objectives.logits import positions_per_slice
from gsqflow.training.runtime import Report

Costs = dict[str, float]  # the KL that each format adds, by its name
Gradients = dict[str, Tensor]  # by a block's hidden states, and by what blocks share
HIDDEN = "hidden"
SUB_BLOCK = 32
MEDIAN_FRACTION = 0.1  # of a module's cost is replaced by its median over the layers


@dataclass(frozen=True)
class Measurer:
    model: BlockModel
    tokens: Tensor
    formats_for: Callable[[int], Mapping[str, CodeFormat]]  # given the width of a row
    solver: Solver
    limit_outliers: bool
    stored_type: torch.dtype  # of the layers' inputs
    seed: int
    report: Report

    def measure(
        self, table_keys: Mapping[str, str], folder: Path
    ) -> tuple[dict[int, dict[str, Costs]], dict[str, Costs]]:
        """Return the costs by layer and module, and those of the tables. A tied one is the head.

        Each layer's inputs wait in `folder`, so that only one block is ever in memory.
        """
        model, count = self.model, len(self.model.blocks)
        with torch.no_grad():
            batches = model.embed_in_batches(self.tokens)
            for layer in range(count):
                for number, states in enumerate(batches):
                    stored = {HIDDEN: states.hidden.to(self.stored_type)} | states.side
                    # Copied, since a file can't hold views, or one tensor under two names.
                    copies = {name: tensor.clone() for name, tensor in stored.items()}
                    save_tensors(folder / f"{layer}-{number}", copies)
                with block_precision(model.device):
                    model.advance(batches, range(layer, layer + 1))
                self.report(layer + 1, 5 * count)

        gradients, head, head_inverse = self._through_head(batches, table_keys[HEAD])
        del batches
        layers = {}
        for layer in reversed(range(count)):
            paths = [folder / f"{layer}-{number}" for number in range(len(gradients))]
            with model.block(layer) as block:
                layers[layer] = self._through_block(block, list(map(self._load, paths)), gradients)
            self.report(5 * count - 4 * layer, 5 * count)

        tables = {HEAD: self._costs(head, partial(self._rows, table_keys[HEAD]), head_inverse)}
        first = torch.cat([batch[HIDDEN] for batch in gradients])
        # An embedding that is projected to another width, as in OPT, is quantized by no export.
        if first.shape[-1] == model.width:
            key = table_keys.get(EMBEDDING, table_keys[HEAD])
            embedding = Sensitivity(model.checkpoint.shape(key), model.device)
            embedding.add_lookups(self.tokens.to(model.device), first)
            if EMBEDDING in table_keys:
                identity = InverseHessian.identity(model.width, model.device)
                tables[EMBEDDING] = self._costs(embedding, partial(self._rows, key), identity)
            else:
                as_input = self._costs(embedding, partial(self._rows, key), head_inverse)
                tables[HEAD] = {name: kl + as_input[name] for name, kl in tables[HEAD].items()}
        return _toward_medians(dict(sorted(layers.items()))), tables

    def _through_head(
        self, batches: list[States], key: str
    ) -> tuple[list[Gradients], Sensitivity, InverseHessian]:
        model, device = self.model, self.model.device
        head = Sensitivity(model.checkpoint.shape(key), device)
        sums = InputStatistics(model.width, device, self.limit_outliers)
        random, gradients = torch.Generator(device).manual_seed(self.seed), []
        with model.head():
            for states in batches:
                sums.add(model.head_inputs(states.hidden), None)
                parts = []
                for hidden in states.hidden.flatten(0, 1).split(positions_per_slice(model)):
                    # A sequence for each token, since a slice may exceed the model's positions.
                    leaf = hidden[:, None].detach().requires_grad_()
                    with _watching({model.head_module: head}), block_precision(device):
                        logits = model.logits(leaf)
                    noise = _fisher_noise(logits.detach(), random).to(logits.dtype)
                    parts.append(torch.autograd.grad(logits, leaf, noise)[0])
                gradients.append({HIDDEN: torch.cat(parts).view_as(states.hidden)})
        return gradients, head, self._inverse(key, sums.hessian)

    def _through_block(
        self, block: Block, inputs: list[States], gradients: list[Gradients]
    ) -> dict[str, Costs]:
        """Turn the `gradients` by the block's outputs into those by its inputs, in place."""
        device, linears = self.model.device, block.linears
        sensitivities = {
            name: Sensitivity(linear.weight.shape, device) for name, linear in linears.items()
        }
        experts = block.experts
        routed = RoutedSensitivity(experts, device, self.limit_outliers) if experts else None
        for number, states in enumerate(inputs):
            leaves = {n: t.requires_grad_() for n, t in _differentiable(states).items()}
            with (
                _watching({linears[n]: sensitivities[n] for n in linears}),
                block_precision(device),
            ):
                outputs = block(states, routed=routed)
            following = _differentiable(states.after(block.layer, outputs))
            upstream = gradients[number]
            by_leaf = torch.autograd.grad(
                [following[name] for name in upstream],
                list(leaves.values()),
                list(upstream.values()),
                materialize_grads=True,
            )
            gradients[number] = dict(zip(leaves, by_leaf, strict=True))

        sums = input_statistics(block, linears, inputs, device, self.limit_outliers)
        costs, hessians, shared = {}, sums.hessians(), sums.shared_inputs
        del sums
        inputs.clear()
        for names in shared:
            inverse = self._inverse(f"layer {block.layer}'s {names[0]}", hessians.pop(names[0]))
            for name in names:
                rows = linears[name].weight.__getitem__
                costs[name] = self._costs(sensitivities.pop(name), rows, inverse)
        costs = {name: costs[name] for name in linears if name in costs}
        if routed and block.experts:
            by_stack = []
            for stack, sensitivity in routed.sensitivities.items():
                inverse = self._inverse(f"the experts' {stack}", routed.inputs[stack].hessian)
                by_stack.append(self._costs(sensitivity, partial(routed.read_rows, stack), inverse))
            first, second = by_stack
            both = {name: kl + second[name] for name, kl in first.items() if name in second}
            costs[block.experts.local_name] = both
        return costs

    @torch.no_grad()
    def _costs(
        self,
        sensitivity: Sensitivity,
        read_rows: Callable[[list[int]], Tensor],
        inverse: InverseHessian,
    ) -> Costs:
        formats = self.formats_for(len(sensitivity.moments))
        sums = sensitivity.costs(read_rows, inverse, formats, self.solver)
        if not all(map(math.isfinite, sums.values())):
            raise GsqflowError("The model's gradients hold NaN or infinite values.")
        return {name: total / self.tokens.numel() for name, total in sums.items()}

    def _inverse(self, name: str, hessian: Tensor) -> InverseHessian:
        together = KeptTogether(sub_block=math.gcd(SUB_BLOCK, len(hessian)))
        return self.solver.invert(name, hessian, together)

    def _rows(self, key: str, rows: list[int]) -> Tensor:
        return torch.cat([self.model.read_rows(key, range(row, row + 1)) for row in rows])

    def _load(self, path: Path) -> States:
        side = load_tensors(path, self.model.device)
        path.unlink()
        return States(side.pop(HIDDEN).float(), side)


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


def _differentiable(states: States) -> Gradients:
    return {HIDDEN: states.hidden} | {n: t for n, t in states.side.items() if is_shared(n)}


def _fisher_noise(logits: Tensor, random: torch.Generator) -> Tensor:
    """Return noise of the covariance `diag(p) - pp'`. It varies less than sampled tokens would."""
    probabilities = logits.float().softmax(-1)
    signs = torch.empty_like(probabilities).uniform_(-1, 1, generator=random)
    noise = probabilities.sqrt().copysign_(signs)
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


@contextmanager
def _watching(sensitivities: Mapping[nn.Module, Sensitivity]) -> Iterator[None]:
    """Have each module's calls added to its sensitivity, once their gradients are known."""

    def note(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(sensitivities[module].add, args[0].detach()))

    with ExitStack() as hooks:
        for module in sensitivities:
            hooks.enter_context(module.register_forward_hook(note))
        yield
