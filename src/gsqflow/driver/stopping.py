"""Ctrl-C, SIGTERM and SIGHUP: whichever process they reach, the jobs save and the run ends."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

from gsqflow.jobs import client
from gsqflow.jobs.signals import kill_descendants

REPEAT_SECONDS = 1  # for a job that was only about to start
ECHO_SECONDS = 2  # `timeout` and `uv run` pass on a signal that has come here already


@contextmanager
def ending_at_once() -> Iterator[None]:
    """For work that has nothing to save, such as planning and downloading.

    An exception would wait for every thread that is hashing or downloading a file.
    """
    earlier = _handle_with(_end_now)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _handle_with(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Return the earlier handlers. A signal that is ignored, as under nohup, stays so."""
    return {
        number: signal.signal(number, handler)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }


def _end_now(number: int, _: FrameType | None = None) -> None:
    """End as a crash would, which every step of a run is made to survive."""
    kill_descendants()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is spared its own signals


class Stopper:
    def __init__(self) -> None:
        self.was_interrupted = False
        self._interrupted_at = 0.0
        self._ended = threading.Event()
        self._terminals = [
            stream.fileno() for stream in (sys.stdout, sys.stderr) if stream.isatty()
        ]

    def watch(self) -> None:
        _handle_with(self._stop)

    def end(self) -> None:
        """Note that no job is left, and so nothing to save."""
        self._ended.set()

    def _stop(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP:  # the terminal has gone, and printing to it would fail
            for descriptor in self._terminals:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if self.was_interrupted:
            if number == signal.SIGINT and time.monotonic() - self._interrupted_at > ECHO_SECONDS:
                self._show_cursor()
                _end_now(number)
            return
        self.was_interrupted, self._interrupted_at = True, time.monotonic()
        if self._ended.is_set():
            _end_now(number)
        threading.Thread(target=self._stop_local_jobs, daemon=True).start()
        raise KeyboardInterrupt  # on which Snakemake cancels a cluster's jobs, and waits for others

    def _show_cursor(self) -> None:
        """The display of progress has hidden it."""
        for descriptor in self._terminals:
            os.write(descriptor, b"\x1b[?25h")

    def _stop_local_jobs(self) -> None:
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if client.__name__ in process.cmdline():
                        process.terminate()
            if self._ended.wait(REPEAT_SECONDS):
                return
