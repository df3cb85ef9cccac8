"""The command behind every rule: has the fork server run a job, or else a process of its own.

It starts once per job, so it imports as little as it can.
"""

import os
import signal
import socket
import sys
from contextlib import suppress

from gsqflow.jobs.imports import long_imports
from gsqflow.jobs.protocol import (
    IDLE,
    SOCKET_VARIABLE,
    fork,
    send_exit_code,
    send_job,
    stoppable_by,
    supervise,
)


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the run decides what a hang-up means
    link, log, *arguments = sys.argv[1:]
    # The log that Snakemake knows points at the job's own, which outlasts each try.
    with suppress(OSError):  # a full disk, or a file system without links
        os.symlink(os.path.relpath(log, os.path.dirname(link)), link)  # noqa: PTH120, PTH211
    address = os.environ.get(SOCKET_VARIABLE)
    try:
        code = _send_to_the_server(address, arguments) if address else None
    except KeyboardInterrupt:
        return 1
    if code is not None:
        return code
    with long_imports():  # once for all the jobs of a group
        from gsqflow.jobs.group import run_with_its_group

    return run_with_its_group(arguments, _run_in_a_fork)


def _send_to_the_server(address: str, arguments: list[str]) -> int | None:
    """Try first the process that the last job has left, which spares the server a fork."""
    code = send_job(os.path.join(os.path.dirname(address), IDLE), arguments)  # noqa: PTH118, PTH120
    return send_job(address, arguments) if code is None else code


def _run_in_a_fork(arguments: list[str]) -> int:
    """Only another process can end a job that is stuck in native code."""
    from gsqflow.jobs.execute import execute

    ours, theirs = socket.socketpair()

    def run() -> int:
        ours.close()
        with stoppable_by(theirs):
            code = execute(arguments)
        send_exit_code(theirs, code)
        return code

    with theirs:
        pid = fork(run)
    with ours:
        return supervise(ours, pid)


if __name__ == "__main__":
    sys.exit(main())
