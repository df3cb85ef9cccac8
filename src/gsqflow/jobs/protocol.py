"""Handing a job to another process over a Unix socket: both ends of the exchange.

The sender writes the job's arguments. The receiver answers with one byte as it takes the job,
and with the exit code when it is done. The sender asks for a stop by closing its half.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from select import select

from gsqflow.jobs.signals import handle_stop_signals

SOCKET_VARIABLE = "GSQFLOW_SERVER"
# A receiver's stdin is a pipe from the run. It closes when the run ends, however it ends.
LIFELINE = 0


def send_job(address: str, arguments: list[str]) -> int | None:
    """Return the job's exit code, or None if nobody at the address took the job."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            connection.sendall(b"\0".join(map(os.fsencode, arguments)) + b"\0\0")
            accepted = connection.recv(1)
        except OSError:
            return None
        if not accepted:
            return None

        def ask_to_stop(*_: object) -> None:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

        # After a signal, the run waits for as long as the job takes to save.
        handle_stop_signals(ask_to_stop)
        code = connection.recv(1)
        return code[0] if code else 1  # a job that was killed sends none


def connections(listener: socket.socket) -> Iterator[socket.socket]:
    """Yield one sender's connection after another, until the run ends."""
    while LIFELINE not in select([listener.fileno(), LIFELINE], [], [])[0]:
        with listener.accept()[0] as connection:
            yield connection


def receive_job(connection: socket.socket) -> list[str] | None:
    """Return the arguments that `send_job` sent, unless the sender has gone."""
    request = b""
    with suppress(OSError):
        while received := connection.recv(1 << 16):
            if (request := request + received).endswith(b"\0\0"):
                connection.sendall(b"+")
                return [os.fsdecode(part) for part in request[:-2].split(b"\0")]
    return None


@contextmanager
def stoppable_by(connection: socket.socket) -> Iterator[None]:
    """Send this process SIGTERM if the job's sender asks for a stop, or the run goes away.

    Afterwards such signals are ignored, so that the exit code still gets sent.
    """
    done, working = socket.socketpair()

    def watch() -> None:
        ready, _, _ = select([done.fileno(), connection.fileno(), LIFELINE], [], [])
        if done.fileno() not in ready:
            os.kill(os.getpid(), signal.SIGTERM)

    handle_stop_signals(signal.SIG_DFL)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with done, working:
        try:
            yield
        finally:
            handle_stop_signals(signal.SIG_IGN)
            working.shutdown(socket.SHUT_WR)
            watcher.join()


def send_exit_code(connection: socket.socket, code: int) -> None:
    with suppress(OSError):  # the terminal may have gone
        sys.stdout.flush()
    with suppress(OSError):  # and so may the sender
        connection.sendall(bytes([code]))
