"""The command behind every rule: has the fork server run a job, or runs it here.

It starts once per job, so it imports as little as it can.
"""

import os
import signal
import sys
from contextlib import suppress

from gsqflow.jobs.imports import long_imports
from gsqflow.jobs.protocol import SOCKET_VARIABLE, send_job


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the run decides what a hang-up means
    link, log, *arguments = sys.argv[1:]
    # The log that Snakemake knows points at the job's own, which outlasts each try.
    with suppress(OSError):  # a full disk, or a file system without links
        os.symlink(os.path.relpath(log, os.path.dirname(link)), link)  # noqa: PTH120, PTH211
    address = os.environ.get(SOCKET_VARIABLE)
    try:
        code = send_job(address, arguments) if address else None
    except KeyboardInterrupt:
        return 1
    if code is not None:
        return code
    with long_imports():
        from gsqflow.jobs.execute import execute

    return execute(arguments)


if __name__ == "__main__":
    sys.exit(main())
