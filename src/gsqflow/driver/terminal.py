"""What of Snakemake's own output reaches the terminal. Its log file has all of it."""

import logging
import signal
from collections.abc import Callable
from types import FrameType

from gsqflow.driver.snakemake_internals import Snakemake


class Terminal:
    def __init__(self, snakemake: Snakemake, has_failures: Callable[[], bool]) -> None:
        self._snakemake, self._has_failures = snakemake, has_failures
        # Whether our progress stands in for Snakemake's account of the run.
        self.is_ours = not (
            snakemake.is_verbose or snakemake.is_dry_run or snakemake.has_other_rules
        )
        self.was_interrupted = False
        snakemake.filter_terminal(self._is_news)

    def watch_signals(self) -> None:
        """Note Ctrl-C and SIGTERM on their way to Snakemake's handlers."""
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if callable(handler):
                signal.signal(number, self._noting(handler))

    def _noting(self, handler: Callable[..., object]) -> Callable[..., object]:
        def note(number: int, frame: FrameType | None) -> object:
            self.was_interrupted = True
            return handler(number, frame)

        return note

    def _is_news(self, record: logging.LogRecord) -> bool:
        if not (self.is_ours and self._snakemake.wants_dag):
            return True
        if record.levelno < logging.WARNING:
            return False
        # After an interruption or a job's own message, Snakemake's errors only repeat it.
        return not (self.was_interrupted or self._has_failures())
