"""Reading and writing while a GPU computes. A CPU needs its cores, so there it is done in turn."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import torch

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def read_ahead(
    load: Callable[[Item], Loaded], items: Iterable[Item], device: torch.device
) -> Iterator[Loaded]:
    """Yield what `load` makes of each item, while a thread loads the next."""
    if device.type == "cpu":
        yield from map(load, items)
        return

    def load_for_the_device(item: Item) -> Loaded:
        with torch.cuda.device(device):  # or pinning memory would start CUDA on the first GPU
            return load(item)

    with ThreadPoolExecutor(1) as thread:
        earlier = None
        for item in items:
            coming = thread.submit(load_for_the_device, item)
            if earlier:
                yield earlier.result()
            earlier = coming
        if earlier:
            yield earlier.result()


class Background:
    """Runs one task at a time in a thread, while entered. A task's error comes with the next."""

    def __init__(self, device: torch.device) -> None:
        self._has_cores = device.type != "cpu"
        self._thread: ThreadPoolExecutor | None = None
        self._task: Future[None] | None = None

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1) if self._has_cores else None
        return self

    def __exit__(self, *_: object) -> None:
        if thread := self._thread:
            self._thread = None
            thread.shutdown()
        self.wait()

    def run(self, task: Callable[[], None]) -> None:
        self.wait()
        if self._thread:
            self._task = self._thread.submit(task)
        else:
            task()

    def wait(self) -> None:
        if task := self._task:
            self._task = None
            task.result()
