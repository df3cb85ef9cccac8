"""Holding windows in memory between uses that lie close together, so that they are read once."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable

import torch

from gsqflow.activations.prefetch import Tensors


class Pool:
    """A cache of windows, which changes nothing but the speed. Several threads may take them."""

    def __init__(
        self,
        load: Callable[[int], Tensors],
        size: int,
        device: torch.device,
        on_host: Collection[str] = (),
    ) -> None:
        """`size` is that of the schedule's pool. The tensors named `on_host` always stay there."""
        self._load, self._size, self._device, self._on_host = load, size, device, on_host
        self._lock = threading.Lock()
        self._loading: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._held: dict[int, Tensors] = {}
        self._taken: dict[int, int] = {}  # bytes on the device, by window
        self._stays: defaultdict[int, deque[int]] = defaultdict(deque)  # the uses in each
        self._room = 0

    def expect(self, uses: Iterable[int], room: int) -> None:
        """Take note of the windows to come. Those beyond `room` bytes are held on the host."""
        self._room, last = room, dict[int, int]()
        for use, window in enumerate(uses):
            # In two sweeps a window may come first and then last, and sorting a batch moves it too.
            if window in last and use - last[window] < 3 * self._size:
                self._stays[window][-1] += 1
            else:
                self._stays[window].append(1)
            last[window] = use

    def take(self, window: int) -> Tensors:
        with self._lock:
            loading, stays = self._loading[window], self._stays[window]
        with loading:
            tensors = self._held[window] if window in self._held else self._load(window)
            if stays and stays[0] > 1:
                stays[0] -= 1
                return self._held.get(window) or self._hold(window, tensors)
            if stays:
                stays.popleft()
            with self._lock:
                self._room += self._taken.pop(window, 0)
            return self._held.pop(window, tensors)

    def _hold(self, window: int, tensors: Tensors) -> Tensors:
        movable = {name: part for name, part in tensors.items() if name not in self._on_host}
        size = sum(part.nbytes for part in movable.values())
        with self._lock:
            if fits := size <= self._room:
                self._room, self._taken[window] = self._room - size, size
        # The host's copy isn't pinned, since pinned memory comes in powers of two.
        device = self._device if fits else torch.device("cpu")
        moved = {n: t.to(device, non_blocking=fits, copy=True) for n, t in movable.items()}
        self._held[window] = tensors | moved
        return self._held[window]


def numbered(windows: Iterable[Tensors]) -> Tensors:
    """Return a batch's tensors apart, since some may be on the device and others on the host."""
    return {f"{n}:{name}": window[name] for n, window in enumerate(windows) for name in window}


def joined(parts: Tensors, names: Iterable[str]) -> Tensors:
    """Undo `numbered`, once all are on the device."""
    return {
        name: torch.cat([part for key, part in parts.items() if key.partition(":")[2] == name])
        for name in names
    }
