"""The entry point of each process that torchrun or Ray starts for a job."""

import os
import sys

from gsqflow.jobs.imports import long_imports


def start_worker(*arguments: str) -> int:
    """Import torch quickly, do this rank's part of the job, and return its exit code."""
    with long_imports():
        from gsqflow.jobs.worker import main

    return main(*arguments)


if __name__ == "__main__":
    # Without the usual cleanup, which can wait for ever on a process that has failed.
    os._exit(start_worker(*sys.argv[1:]))
