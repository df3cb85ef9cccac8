"""Loading batches onto a GPU in other threads, while it computes the earlier ones."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from gsqflow.device import mark, wait_for
from gsqflow.portions import PROFILES

Tensors = dict[str, Tensor]
Load = Callable[[Sequence[int]], Tensors]


class Prefetcher:
    def __init__(self, load: Load, device: torch.device) -> None:
        """`load` returns the tensors of some sequences, wherever they are."""
        self._load, self._device, self._ahead = load, device, PROFILES[device.type].batches_ahead
        self._pool = ThreadPoolExecutor(max(1, self._ahead))
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._coming: Iterator[Sequence[int]] = iter(())
        self._loading: deque[tuple[list[int], Future[Tensors]]] = deque()

    def expect(self, batches: Iterable[Sequence[int]]) -> None:
        self._coming = iter(batches)
        self._loading.clear()
        self._top_up()

    def __call__(self, sequences: Sequence[int]) -> Tensors:
        """Return the tensors on the device. A batch that wasn't expected is loaded now."""
        if self._loading and self._loading[0][0] == list(sequences):
            tensors = self._loading.popleft()[1].result()
            self._top_up()
        else:
            tensors = self._fetch(sequences, None)
        if self._copies is not None:
            for tensor in tensors.values():  # or its memory could be reused while still being read
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensors

    def _top_up(self) -> None:
        for sequences in islice(self._coming, self._ahead - len(self._loading)):
            fetching = self._pool.submit(self._fetch, sequences, mark(self._device))
            self._loading.append((list(sequences), fetching))

    def _fetch(self, sequences: Sequence[int], reached: torch.cuda.Event | None) -> Tensors:
        if self._copies is None:
            return self._load(sequences)
        with torch.cuda.device(self._device), torch.cuda.stream(self._copies):
            # The host launches far ahead of the GPU. Loading at its pace would fill the memory.
            wait_for(reached)
            tensors = {
                name: part.pin_memory().to(self._device, non_blocking=True) if part.is_cpu else part
                for name, part in self._load(sequences).items()
            }
            wait_for(mark(self._device))
        return tensors
