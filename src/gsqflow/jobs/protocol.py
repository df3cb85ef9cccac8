"""Handing a job to another process over a Unix socket: both ends of the exchange.

The sender writes the job's arguments. The receiver answers with its process id as it takes the
job, and with the exit code when it is done. The sender asks for a stop by closing its half.
"""

import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from select import select

from gsqflow.jobs.signals import GRACE_SECONDS, end_unless_saving, handle_stop_signals

SOCKET_VARIABLE = "GSQFLOW_SERVER"
# A receiver's stdin is a pipe from the run. It closes when the run ends, however it ends.
LIFELINE = 0
PID_BYTES = 4
IDLE = "idle"  # beside the server's socket, that of a process which has finished its job


def send_job(address: str, arguments: list[str]) -> int | None:
    """Return the job's exit code, or None if nobody at the address took the job."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            connection.sendall(b"\0".join(map(os.fsencode, arguments)) + b"\0\0")
            pid = connection.recv(PID_BYTES, socket.MSG_WAITALL)
        except OSError:
            return None
        return supervise(connection, int.from_bytes(pid)) if pid else None


def supervise(connection: socket.socket, pid: int) -> int:
    """Wait for the job's exit code. After a signal, wait only for a job that is saving its work."""
    is_asked = is_overdue = False

    def ask_to_stop(*_: object) -> None:
        nonlocal is_asked
        is_asked = True
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    handle_stop_signals(ask_to_stop)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # a GPU's job passes through two senders
    while not select([connection], [], [], GRACE_SECONDS)[0]:
        if is_overdue:
            end_unless_saving(pid)
        is_overdue = is_asked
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
                connection.sendall(os.getpid().to_bytes(PID_BYTES))
                return [os.fsdecode(part) for part in request[:-2].split(b"\0")]
    return None


@contextmanager
def stoppable_by(*senders: socket.socket | int) -> Iterator[None]:
    """Send this process SIGTERM once the sender's connection, or the run's lifeline, is closed.

    Afterwards such signals are ignored, so that the exit code still gets sent.
    """
    done, working = socket.socketpair()
    main_thread = threading.get_ident()

    def watch() -> None:
        if done not in select([done, *senders], [], [])[0]:
            # To the main thread, so that it wakes from whatever it waits for.
            signal.pthread_kill(main_thread, signal.SIGTERM)

    handle_stop_signals(signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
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


def fork(function: Callable[[], int]) -> int:
    """Return the id of a new process, which exits with what `function` returns."""
    with warnings.catch_warnings():
        # Python 3.12 warns of any thread, even the idle ones that libraries start on import.
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        if child := os.fork():
            return child
    code = 1
    try:
        code = function()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
