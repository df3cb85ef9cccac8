"""Ctrl-C, SIGTERM and SIGHUP: whichever process they reach, the jobs save and the run ends."""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType

import psutil

from gsqflow.jobs import client

REPEAT_SECONDS = 1  # for a job that was only about to start


class Stopper:
    def __init__(self) -> None:
        self.was_interrupted = False
        self._ended = threading.Event()
        self._terminals = [
            stream.fileno() for stream in (sys.stdout, sys.stderr) if stream.isatty()
        ]

    def watch(self) -> None:
        """A signal that is ignored, as under nohup, stays so."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def end(self) -> None:
        self._ended.set()

    def _stop(self, number: int, _: FrameType | None) -> None:
        is_first, self.was_interrupted = not self.was_interrupted, True
        if number == signal.SIGHUP:  # the terminal has gone, and printing to it would fail
            for descriptor in self._terminals:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if is_first:
            threading.Thread(target=self._stop_local_jobs, daemon=True).start()
        # On this, Snakemake cancels a cluster's jobs and waits for the local ones.
        if number == signal.SIGINT or (is_first and not self._ended.is_set()):
            raise KeyboardInterrupt

    def _stop_local_jobs(self) -> None:
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if client.__name__ in process.cmdline():
                        process.terminate()
            if self._ended.wait(REPEAT_SECONDS):
                return
