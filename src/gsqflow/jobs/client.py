"""The command behind every rule: has the fork server run a job, or runs it here.

It starts once per job, so it imports as little as it can.
"""

import os
import signal
import socket
import sys
from contextlib import suppress

from gsqflow.jobs.imports import long_imports

SOCKET_VARIABLE = "GSQFLOW_SERVER"
# The server's stdin is a pipe from the run. It closes when the run ends, however it ends.
LIFELINE = 0


def run_on_server(address: str, arguments: list[str]) -> int | None:
    """Return the job's exit code, or None if no server took the job."""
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
            """The run then waits for as long as the job takes to save."""
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, ask_to_stop)
        code = connection.recv(1)
        return code[0] if code else 1


def read_request(connection: socket.socket) -> list[str] | None:
    """Take the job that `run_on_server` sends, unless its sender has gone."""
    request = b""
    with suppress(OSError):
        while received := connection.recv(1 << 16):
            if (request := request + received).endswith(b"\0\0"):
                connection.sendall(b"+")
                return [os.fsdecode(part) for part in request[:-2].split(b"\0")]
    return None


def link_log(link: str, log: str) -> None:
    """Point the log that Snakemake knows at the job's own, which outlasts each try."""
    with suppress(OSError):  # a full disk, or a file system without links
        os.symlink(os.path.relpath(log, os.path.dirname(link)), link)  # noqa: PTH120, PTH211


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the run decides what a hang-up means
    link, log, *arguments = sys.argv[1:]
    link_log(link, log)
    address = os.environ.get(SOCKET_VARIABLE)
    try:
        code = run_on_server(address, arguments) if address else None
    except KeyboardInterrupt:
        return 1
    if code is not None:
        return code
    with long_imports():
        from gsqflow.jobs.execute import execute

    return execute(arguments)


if __name__ == "__main__":
    sys.exit(main())
