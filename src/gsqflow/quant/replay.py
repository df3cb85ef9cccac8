"""Replaying a step as a CUDA graph, for blocks so small that launching kernels takes longest."""

import logging
from collections.abc import Callable

import torch

logger = logging.getLogger(__name__)

EAGER_STEPS = 2  # in which kernels compile and libraries set up, as they can't while recording


class Replayed:
    """Runs a function that always launches the same kernels on the same tensors."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._calls = function, 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._calls == EAGER_STEPS:
            self._graph = self._record()
        self._calls += 1
        if self._graph:
            self._graph.replay()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._function()
        torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self) -> torch.cuda.CUDAGraph | None:
        """Recording runs nothing, so the step can be taken as usual if it fails."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream, which a failed recording doesn't.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, stream=self._stream):
                self._function()
        except RuntimeError as error:
            logger.warning(
                "Steps run one kernel at a time, since they can't be recorded: %s", error
            )
            return None
        return graph
