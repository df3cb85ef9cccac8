"""Running one job after another in the same process."""

import gc
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from gsqflow.device import release_host_memory
from gsqflow.jobs.protocol import LIFELINE, stoppable_by
from gsqflow.log import logger

MOST_KEPT_BYTES = 1 << 30


@contextmanager
def one_job(connection: socket.socket) -> Iterator[None]:
    """Let the job's sender stop it, and take stderr back from the job's log afterwards."""
    stderr = os.dup(sys.stderr.fileno())
    try:
        with stoppable_by(connection, LIFELINE):
            yield
    finally:
        os.dup2(stderr, sys.stderr.fileno())
        os.close(stderr)


def forget_the_job() -> None:
    """Leave nothing that would bear on the next job's log or bytes, and little memory."""
    logger.handlers.clear()
    # Compiled blocks come back from the compiler's cache on disk.
    torch.compiler.reset()
    # A small heap stays, since the next job would only fault the same pages in again.
    if psutil.Process().memory_info().rss > MOST_KEPT_BYTES:
        release_host_memory()
    else:
        gc.collect()
    with suppress(OSError):  # has Linux forget the peak of the host's memory
        Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        with suppress(AttributeError):  # the one is private, and the other recent
            torch._C._cuda_clearCublasWorkspaces()
            torch.accelerator.empty_host_cache()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
