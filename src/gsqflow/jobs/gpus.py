"""Sharing a machine's GPUs between jobs, without importing torch."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle

from gsqflow.files import locked
from gsqflow.machine import VISIBLE
from gsqflow.store.layout import Layout

# Set by a local run. On a cluster the scheduler hands out the GPUs.
SHARED_GPUS = "GSQFLOW_GPUS"


@contextmanager
def claim_gpus(layout: Layout, count: int) -> Iterator[list[int]]:
    """Wait for `count` GPUs that no other job holds, hide the rest, and yield their numbers."""
    gpus = os.environ.get(SHARED_GPUS, "").split()
    if not gpus:  # without the lock, which a job that waits for this worker's GPU holds
        yield []
        return
    with ExitStack() as stack:
        claimed: list[int] = []
        # One job gathers at a time, or two could each hold half of what both need.
        with locked(layout.lock("gpus")):
            for number in cycle(range(len(gpus))):
                if number not in claimed:
                    try:
                        stack.enter_context(locked(layout.lock(f"gpu-{number}"), wait=False))
                        claimed.append(number)
                    except BlockingIOError:
                        time.sleep(0.1 / len(gpus))
                if len(claimed) == min(count, len(gpus)):
                    break
        claimed.sort()
        os.environ[VISIBLE] = ",".join(gpus[number] for number in claimed)
        yield claimed
