"""Replaying a step as a CUDA graph, for blocks so small that launching kernels takes longest."""

import warnings
from collections.abc import Callable

import torch

from gsqflow.errors import GsqflowError
from gsqflow.log import logger


class Replayed:
    """Runs a function that always launches the same kernels on the same tensors.

    In the first call kernels compile and libraries set up. The second shows whether the function
    waits for the device, which can't be recorded. The third is recorded, and replayed from then on.
    """

    def __init__(self) -> None:
        self._calls, self._waits = 0, False
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, function: Callable[[], None]) -> None:
        self._calls += 1
        if self._calls == 3 and not self._waits:
            self._graph = self._record(function)
        if self._graph:
            self._graph.replay()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._calls == 2:
                self._waits = _waits_for_the_device(function)
            else:
                function()
        torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                function()
        except RuntimeError as error:  # after which the allocator can't be trusted
            raise GsqflowError(
                f"A step can't be recorded as a CUDA graph: set `cuda.graphs: false`. {error}"
            ) from error
        return graph


def _waits_for_the_device(function: Callable[[], None]) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = any("called a synchronizing" in str(warning.message) for warning in caught)
    if waits:
        logger.warning("This block waits for the GPU, so its steps aren't replayed as a graph.")
    return waits
