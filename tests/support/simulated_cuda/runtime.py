"""Stand-ins for `torch.cuda` and for Triton's launcher."""

from contextlib import nullcontext
from functools import partial

import torch
from triton.runtime.interpreter import InterpretedFunction

from support.simulated_cuda import graphs, rules
from support.simulated_cuda.nested import flatten, map_nested
from support.simulated_cuda.state import HOPPER, state
from support.simulated_cuda.tensor import dispatch, unwrap

aten = torch.ops.aten
HostGenerator = torch.Generator
# Their arguments needn't hold a tensor of ours. All other factories are built on them.
FACTORIES = aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default
_kernels = torch.library.Library("aten", "IMPL")  # its registrations last as long as it does


def _returning(value):
    return lambda *_, **__: value


class Event:
    """Every operation is over when it returns, so events and streams have nothing to order."""

    __init__ = record = wait = _returning(None)

    def synchronize(self):
        rules.refuse_while_capturing("waiting for an event")  # torch doesn't warn of this one


class Stream:
    __init__ = wait_stream = wait_event = _returning(None)

    def synchronize(self):
        rules.wait("waiting for a stream")


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(metaclass=_AnyGenerator):
    """Makes a CPU's generator, and notes whether the device may draw from it."""

    def __new__(cls, device="cpu"):
        generator = HostGenerator()
        if torch.device(device).type == "cuda":
            state.generators[generator._cdata] = generator
        return generator


def _set_sync_debug_mode(mode):
    state.warns_of_waits = {"default": False, "warn": True}[mode]


CUDA = {
    "_lazy_init": _returning(None),
    "is_available": _returning(True),
    "device_count": _returning(1),
    "current_device": _returning(0),
    "set_device": _returning(None),
    "device": _returning(nullcontext()),
    "get_device_name": _returning(HOPPER.name),
    "get_device_capability": _returning((HOPPER.major, HOPPER.minor)),
    "get_device_properties": _returning(HOPPER),
    "is_bf16_supported": _returning(True),
    "mem_get_info": lambda *_: (state.free_bytes, HOPPER.total_memory),
    "memory_allocated": lambda *_: state.allocated,
    "memory_reserved": lambda *_: state.allocated,
    "max_memory_allocated": lambda *_: state.peak,
    "set_per_process_memory_fraction": _returning(None),
    "empty_cache": _returning(None),
    "Event": Event,
    "Stream": Stream,
    "current_stream": Stream,
    "stream": _returning(nullcontext()),
    "synchronize": lambda *_: rules.wait("waiting for the device"),
    "set_sync_debug_mode": _set_sync_debug_mode,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
    "is_current_stream_capturing": lambda: state.capturing is not None,
    # The device shares the host's default generator.
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "set_rng_state": _returning(None),
    "manual_seed_all": _returning(None),
}


def patch_torch():
    for operation in FACTORIES:
        _kernels.impl(operation, partial(dispatch, operation), "CUDA")
    vars(torch.cuda).update(CUDA)
    torch.Generator = Generator
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.autograd.set_multithreading_enabled(False)  # or a GPU's gradients get their own thread
    # `Module.to` otherwise assigns to `.data`, which can't make a DeviceTensor of a parameter.
    torch.__future__.set_swap_module_params_on_conversion(True)


def patch_triton():
    interpret = InterpretedFunction.run

    def run(function, *arguments, **options):
        given = flatten((arguments, options))
        if any(isinstance(each, torch.Tensor) and not each.is_cuda for each in given):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        state.counts["Triton launches"] += 1

        def kernel(arguments, options):
            interpret(function, *arguments, **options)

        graphs.launch(kernel, *map_nested(unwrap, (arguments, options)))

    InterpretedFunction.run = run
