"""Ctrl-C and SIGTERM, as an exception that training can put off until it has saved."""

import signal
from collections.abc import Callable


def handle_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)


class Stopped(BaseException):
    """The job was asked to stop."""


class StopSignals:
    def __init__(self) -> None:
        self.received = False
        self._deferred = False

    def install(self) -> None:
        handle_stop_signals(self._handle)

    def defer(self) -> None:
        """Have later signals only set `received`. Acting on that is up to the caller."""
        self._deferred = True

    def _handle(self, *_: object) -> None:
        # Only the first one raises, or a second could break into the clean-up.
        first, self.received = not self.received, True
        if first and not self._deferred:
            raise Stopped
