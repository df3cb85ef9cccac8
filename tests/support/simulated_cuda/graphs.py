"""CUDA graphs: a tape of kernels, each with the memory and the numbers that it was recorded on."""

from contextlib import contextmanager

import torch

from support.simulated_cuda.nested import flatten, map_nested
from support.simulated_cuda.state import state


class Graph:
    def __init__(self):
        self._tape = []
        self._before = {}  # each storage that the capture met, with a copy of it

    def record(self, kernel, arguments, options):
        """Add `kernel(arguments, options)` to the tape, and return its result."""
        for tensor in _tensors((arguments, options)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        inputs = map_nested(_fix_shape, (arguments, options))
        result = kernel(arguments, options)  # the code being captured needs its shape
        self._tape.append((kernel, inputs, map_nested(_fix_shape, result)))
        return result

    def undo_capture(self):
        """A real capture runs nothing, so its work is done only by the first replay."""
        for storage, copy in self._before.values():
            if storage.nbytes() == copy.nbytes():  # otherwise it was sized as an `out`
                storage.copy_(copy)
        self._before.clear()

    def replay(self):
        state.counts["graph replays"] += 1
        for kernel, inputs, result in self._tape:
            for recorded, new in zip(_tensors(result), _tensors(kernel(*inputs)), strict=True):
                if recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)


@contextmanager
def capture(graph, **_):
    state.capturing = graph
    try:
        yield
    finally:
        state.capturing = None
        graph.undo_capture()


def launch(kernel, arguments, options):
    if state.capturing:
        return state.capturing.record(kernel, arguments, options)
    return kernel(arguments, options)


def _tensors(value):
    return [each for each in flatten(value) if isinstance(each, torch.Tensor)]


def _fix_shape(value):
    """Keep the memory as it is seen now, even if the tensor is reshaped in place later."""
    return value.detach() if isinstance(value, torch.Tensor) else value
