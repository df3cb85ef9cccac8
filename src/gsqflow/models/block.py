"""One loaded transformer block, callable on its own."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from gsqflow.device import portions
from gsqflow.formats.binary_factors import THIN_IN, THIN_OUT
from gsqflow.models.cpu_attention import quick_attention
from gsqflow.models.experts.layout import is_experts
from gsqflow.models.experts.routed import Experts, ReadExperts, Routed
from gsqflow.models.experts.routing import Dispatch
from gsqflow.models.gpu_attention import fused_attention
from gsqflow.models.patching import forwarding, with_parameters
from gsqflow.models.projection import ROUTER_NAMES
from gsqflow.models.states import Arguments, States, filled, left_behind

# Each distinct input, under the names of the linears that read it.
Inputs = dict[tuple[str, ...], Tensor]
Parameters = dict[str, Tensor]


class Reached(Exception):
    """Ends a forward pass that has come as far as was asked."""


@dataclass(frozen=True)
class Routing:
    """What a block hands to its routed experts."""

    inputs: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, choices]: the experts' numbers
    gates: Tensor  # and their weights


def router_names(block: nn.Module) -> set[str]:
    """Return the modules that choose or weigh experts, with all that is inside them.

    They include the linears into and out of experts that are narrower than the model. Those stay
    dense too, since linears are trained while the experts put out zeros.
    """
    if not any(map(is_experts, block.modules())):
        return set()
    return {name for name, _ in block.named_modules() if ROUTER_NAMES & set(name.split("."))}


def exempt_routers(block: nn.Module, device: torch.device) -> None:
    """Keep routers out of autocast: their scores lie so close that bfloat16 would reorder them."""

    def in_float32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        floats = (x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
        with torch.autocast(device.type, enabled=False):
            return forward(*floats, **kwargs)

    for router in map(block.get_submodule, router_names(block)):
        router.forward = partial(in_float32, router.forward)


def find_linears(block: nn.Module) -> dict[str, nn.Linear]:
    """Return the linears that may be quantized, which routers may not."""
    routers = router_names(block)
    return {
        name: child
        for name, child in block.named_modules()
        if isinstance(child, nn.Linear) and name not in routers
    }


def find_norms(block: nn.Module) -> Parameters:
    """Return the gains to train: every `weight` of one dimension, but none beside a router."""
    if any(map(is_experts, block.modules())):
        return {}
    named = block.named_parameters()
    return {name: gain for name, gain in named if gain.ndim == 1 and name.endswith(".weight")}


class Block:
    """A block with its weights loaded. Its routed experts put out zeros, except in `run`."""

    def __init__(
        self,
        layer: int,
        module: nn.Module,
        arguments: Callable[[torch.Size], Arguments],
        experts: Experts | None,
    ) -> None:
        self.layer, self.module, self.experts = layer, module, experts
        self.linears = find_linears(module)
        self._arguments = arguments
        self._training_call: Callable[..., Any] = functional_call

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: linear.weight for name, linear in self.linears.items()}

    @property
    def norms(self) -> Parameters:
        return find_norms(self.module)

    def compile_training(self) -> None:
        """Compile the calls that need gradients. The few others aren't worth it."""
        self._training_call = torch.compile(_call_module, dynamic=False)

    def __call__(
        self, states: States, parameters: Parameters | None = None, routed: Routed | None = None
    ) -> States:
        """Run the block, with `parameters` and `routed` standing in for its own and its experts."""
        call = self._training_call if torch.is_grad_enabled() else functional_call
        parameters = dict(parameters or {})
        with self.running(states, routed), ExitStack() as stack:
            for name, linear in self.linears.items():
                if f"{name}.{THIN_IN}" in parameters:
                    thin = (parameters.pop(f"{name}.{part}") for part in (THIN_IN, THIN_OUT))
                    stack.enter_context(forwarding(linear, partial(_low_rank, linear, *thin)))
            return self.forward(states, parameters, call)

    @contextmanager
    def running(self, states: States, routed: Routed | None = None) -> Iterator[None]:
        """Have attention take its quickest way, and `routed` stand in for the experts."""
        with ExitStack() as stack:
            if self.experts:
                stack.enter_context(forwarding(*self.experts.stand_in(routed or _no_output)))
            stack.enter_context(quick_attention(states.hidden))
            stack.enter_context(fused_attention(states.hidden.device))
            yield

    def forward(
        self,
        states: States,
        parameters: Parameters | None = None,
        call: Callable[..., Any] = functional_call,
    ) -> States:
        """Call the module with the arguments that the model gives it. It must be `running`."""
        template = self._arguments(states.hidden.shape[:2])
        arguments = filled(template, self.layer, states.side)
        args = [value for slot, value in arguments.items() if isinstance(slot, int)]
        kwargs = {slot: value for slot, value in arguments.items() if isinstance(slot, str)}
        output = call(self.module, parameters or {}, (states.hidden, *args), kwargs)
        return States(hidden_of(output).float(), left_behind(template, arguments, states.side))

    def cast(self, parameters: Parameters) -> Parameters:
        """Add the other linears' weights, and cast all as autocast would for every batch anew."""
        cast = dict(parameters)
        for name, linear in self.linears.items():
            if f"{name}.{THIN_IN}" in parameters:  # its own weight is unused, and may not be loaded
                continue
            weight = parameters.get(f"{name}.weight", linear.weight)
            if torch.is_autocast_enabled(weight.device.type) and not torch.is_grad_enabled():
                cast[f"{name}.weight"] = weight.to(torch.get_autocast_dtype(weight.device.type))
        return cast

    def run(
        self,
        batches: Iterable[States],
        parameters: Parameters | None = None,
        read_experts: ReadExperts | None = None,
    ) -> Iterator[States]:
        """Run the whole block on each batch, holding one slice of its experts at a time."""
        parameters = self.cast(parameters or {})
        if not (experts := self.experts):
            yield from (self(states, parameters) for states in batches)
            return
        read = experts.keeping(read_experts or experts.read)
        for group in _rounds(batches):
            routings = [self.routing(states, parameters) for states in group]
            totals = [torch.zeros_like(routing.inputs, dtype=torch.float32) for routing in routings]
            for numbers in experts.slices:
                stacks, function = read(numbers), experts.function(numbers)
                for routing, total in zip(routings, totals, strict=True):
                    dispatch = Dispatch.of(routing.chosen, routing.gates, numbers)
                    if len(dispatch.tokens):
                        inputs = routing.inputs[dispatch.tokens]
                        total[dispatch.tokens] += function(inputs, dispatch, stacks)
                del stacks
            for states, total in zip(group, totals, strict=True):
                yield self(states, parameters, lambda *_, total=total: total)

    def routing(self, states: States, parameters: Parameters | None = None) -> Routing:
        """Run the block as far as its routed experts."""
        routings: list[Routing] = []

        def record(inputs: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
            routings.append(Routing(inputs, chosen, gates))
            raise Reached

        with suppress(Reached):
            self(states, parameters, record)
        return routings[0]

    @contextmanager
    def silencing(self, linears: Iterable[str]) -> Iterator[None]:
        """Have these linears put out zeros, at no cost."""
        with ExitStack() as stack:
            for linear in map(self.linears.__getitem__, linears):
                stack.enter_context(forwarding(linear, partial(_zeros, linear.out_features)))
            yield

    def holding(self, parameters: Parameters) -> AbstractContextManager[None]:
        """Use `parameters` in place of the block's, in every call."""
        return with_parameters(self.module, parameters)

    def trace(self, states: States) -> tuple[States, Inputs]:
        """Run the block, and also return its linears' inputs."""
        with self._recording(last=None) as inputs:
            output = self(states)
        return output, inputs

    def inputs(self, states: States) -> Inputs:
        """Return the linears' inputs, running only until all are known."""
        with self._recording(last=self.linears) as inputs, suppress(Reached):
            self(states)
        return inputs

    @contextmanager
    def _recording(self, last: Collection[str] | None) -> Iterator[Inputs]:
        inputs: Inputs = {}

        def record(name: str, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
            readers = next((names for names, seen in inputs.items() if seen is args[0]), ())
            inputs.pop(readers, None)
            inputs[*readers, name] = args[0]
            if last and set(last) <= {reader for names in inputs for reader in names}:
                raise Reached

        with ExitStack() as hooks:
            for name, linear in self.linears.items():
                hooks.enter_context(linear.register_forward_pre_hook(partial(record, name)))
            yield inputs


def _rounds(batches: Iterable[States]) -> Iterator[list[States]]:
    """Group batches, so that a block's experts are read once for many."""
    waiting = iter(batches)
    for first in waiting:
        # A batch's routed inputs and the experts' sums are as large again.
        count = portions(first.hidden.device).round // (3 * first.hidden.nbytes)
        yield [first, *islice(waiting, max(0, count - 1))]


def _no_output(inputs: Tensor, *_: Tensor) -> Tensor:
    return torch.zeros_like(inputs)


def _low_rank(linear: nn.Linear, first: Tensor, second: Tensor, inputs: Tensor) -> Tensor:
    return nn.functional.linear(nn.functional.linear(inputs, first), second, linear.bias)


def _zeros(outputs: int, inputs: Tensor) -> Tensor:
    return inputs.new_zeros(*inputs.shape[:-1], outputs)


def _call_module(module: nn.Module, parameters: Parameters, args: Any, kwargs: Any) -> Any:
    """Call the module. The compiler needs a frame to start from, and skips those inside torch."""
    return functional_call(module, parameters, args, kwargs)


def hidden_of(output: Tensor | tuple[Any, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
