"""One pass through the model, and one back with a random probe of its Fisher information.

The way back shows what every linear was given, and the probe's gradient by what it put out.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsqflow.activations.statistics import is_finite
from gsqflow.config.schema import HEAD
from gsqflow.device import block_precision, matmul_type
from gsqflow.errors import GsqflowError
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routed import Routed
from gsqflow.models.likely_tokens import likely_tokens, logits_of, slices
from gsqflow.models.states import States
from gsqflow.tensor_files import load_tensors, save_tensors

HIDDEN = "hidden"


@dataclass
class Call:
    """One call of a linear, on a batch of windows."""

    name: str
    inputs: Tensor  # the same object for linears that share them
    gradient: Tensor | None = None  # by the output, if that affects the logits


def distinct_inputs(calls: list[Call]) -> list[list[Call]]:
    """Group the calls that read the same input."""
    readers = defaultdict(list)
    for call in calls:
        readers[call.inputs].append(call)
    return list(readers.values())


class Probe:
    """Go forward through each layer, back through the head, and back through each layer.

    The layers' inputs wait in `folder`, so that only one block is ever in memory.
    """

    def __init__(
        self, model: BlockModel, tokens: Tensor, folder: Path, stored_type: torch.dtype
    ) -> None:
        self._model, self._folder, self._stored_type = model, folder, stored_type
        with torch.no_grad():
            self.batches = model.embed_in_batches(tokens)  # as far as they have come
        # For each batch, by the hidden states and by all else that blocks are given.
        self._gradients: list[dict[str, Tensor]] = []

    @torch.no_grad()
    def forward(self, layer: int) -> None:
        for number, states in enumerate(self.batches):
            stored = {HIDDEN: states.hidden.to(self._stored_type)} | states.side
            # Copied, since a file can't hold views, or one tensor under two names.
            copies = {name: tensor.clone() for name, tensor in stored.items()}
            save_tensors(self._folder / f"{layer}-{number}", copies)
        with block_precision(self._model.device):
            self._model.advance(self.batches, range(layer, layer + 1))
        if not all(is_finite(states.hidden) for states in self.batches):
            if experts := self._model.experts(layer):  # of which `preflight` has seen only some
                for numbers in experts.slices:
                    experts.read_finite(numbers, f"Layer {layer}")
            raise GsqflowError(f"Layer {layer}'s output overflows to NaN or infinite values.")

    def back_through_head(self, seed: int) -> Iterator[tuple[Call, Tensor]]:
        """Yield each call of the head, with the rows that it used. The model must hold its head."""
        model = self._model
        model.cast(model.head_module, matmul_type(model.device))
        random = torch.Generator(model.device).manual_seed(seed)
        while self.batches:
            hidden, parts = self.batches.pop(0).hidden, []
            for part in slices(hidden):
                tokens, leaf = likely_tokens(model, part), part.detach().requires_grad_()
                with _recording({HEAD: model.head_module}) as calls:
                    logits = logits_of(model, leaf, tokens)
                noise = _fisher_noise(logits.detach(), random).to(logits.dtype)
                parts.append(torch.autograd.grad(logits, leaf, noise)[0])
                yield calls[0], tokens
            self._gradients.append({HIDDEN: torch.cat(parts).view_as(hidden)})

    def back_through(self, block: Block, routed: Routed | None) -> Iterator[list[Call]]:
        """Yield each batch's calls of the block's linears. `routed` stands in for its experts."""
        self._model.cast(block.module, matmul_type(self._model.device))
        for number, upstream in enumerate(self._gradients):
            states = self._load(self._folder / f"{block.layer}-{number}")
            leaves = {n: t.requires_grad_() for n, t in _differentiable(states).items()}
            with _recording(block.linears) as calls, block_precision(self._model.device):
                outputs = block(states, routed=routed)
            following = _differentiable(states.after(block.layer, outputs))
            by_leaf = torch.autograd.grad(
                [following[name] for name in upstream],
                list(leaves.values()),
                list(upstream.values()),
                materialize_grads=True,
            )
            self._gradients[number] = dict(zip(leaves, by_leaf, strict=True))
            yield calls

    @property
    def gradients(self) -> list[States]:
        """Each batch's gradient by its states, as far back as it has come."""
        return [
            States(batch[HIDDEN], {name: batch[name] for name in batch if name != HIDDEN})
            for batch in self._gradients
        ]

    def _load(self, path: Path) -> States:
        side = load_tensors(path, self._model.device)
        path.unlink()
        return States(side.pop(HIDDEN).float(), side)


def _differentiable(states: States) -> dict[str, Tensor]:
    return {HIDDEN: states.hidden} | {n: t for n, t in states.side.items() if t.is_floating_point()}


def _fisher_noise(logits: Tensor, random: torch.Generator) -> Tensor:
    """Return noise of the covariance `diag(p) - pp'`. It varies less than sampled tokens would."""
    probabilities = logits.float().softmax(-1)
    signs = torch.empty_like(probabilities).uniform_(-1, 1, generator=random)
    noise = probabilities.sqrt().copysign_(signs)
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


@contextmanager
def _recording(modules: Mapping[str, nn.Module]) -> Iterator[list[Call]]:
    """List the modules' calls. A later backward pass fills in their gradients."""
    calls: list[Call] = []
    detached: dict[Tensor, Tensor] = {}

    def record(name: str, _module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        calls.append(call := Call(name, detached.setdefault(args[0], args[0].detach())))
        if output.requires_grad:
            output.register_hook(partial(setattr, call, "gradient"))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield calls
