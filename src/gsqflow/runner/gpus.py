"""Sharing a machine's GPUs between jobs, without importing torch."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle

from gsqflow.files import locked
from gsqflow.store.layout import Layout

VISIBLE = "CUDA_VISIBLE_DEVICES"
# Set by a local run. On a cluster the scheduler hands out the GPUs.
SHARED_GPUS = "GSQFLOW_GPUS"


def visible_gpus() -> list[str]:
    if VISIBLE in os.environ:
        names = [name.strip() for name in os.environ[VISIBLE].split(",")]
        return [name for name in names if name not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


@contextmanager
def claim_gpu(layout: Layout) -> Iterator[None]:
    """Wait for a GPU that no other job holds, and hide the rest from this process."""
    with ExitStack() as stack:
        gpus = os.environ.get(SHARED_GPUS, "").split()
        for number, gpu in cycle(enumerate(gpus)):
            try:
                stack.enter_context(locked(layout.lock(f"gpu-{number}"), wait=False))
            except BlockingIOError:
                time.sleep(0.1)
            else:
                os.environ[VISIBLE] = gpu
                break
        yield
