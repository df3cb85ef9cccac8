"""A process that stays on one GPU and runs its jobs in turn, so that CUDA starts only once.

The kernels that it has compiled and loaded stay too. After any failure it is replaced.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import torch

from gsqflow.device import release_host_memory
from gsqflow.jobs.execute import execute, parse
from gsqflow.jobs.gpus import SHARED_GPUS, claim_gpus
from gsqflow.jobs.protocol import (
    LIFELINE,
    connections,
    receive_job,
    send_exit_code,
    send_job,
    stoppable_by,
)
from gsqflow.log import logger
from gsqflow.machine import VISIBLE
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.tickets import read_ticket


def address_of(folder: Path, number: int) -> str:
    return str(folder / f"gpu-{number}")


def run_job(arguments: list[str], folder: Path) -> int:
    """Have a worker run the job if it takes one GPU, and otherwise run it here."""
    if os.environ.get(SHARED_GPUS):
        options = parse(arguments)
        layout = Layout(options.output)
        job, config = read_ticket(layout, options.key), require_manifest(layout).config
        if job and job.gpus(config) and not job.launch(config).is_distributed:
            with claim_gpus(layout.shared, 1) as (number,):
                code = send_job(address_of(folder, number), arguments)
            if code is not None:
                return code
    return execute(arguments)


def work(listener: socket.socket, gpu: str) -> int:
    """Run jobs until one fails or the run ends."""
    os.environ.update({VISIBLE: gpu, SHARED_GPUS: ""})  # whoever sends a job has claimed the GPU
    stderr = os.dup(sys.stderr.fileno())  # which each job points at its log
    for connection in connections(listener):
        if (arguments := receive_job(connection)) is None:
            continue
        with stoppable_by(connection, LIFELINE):
            code = execute(arguments)
        os.dup2(stderr, sys.stderr.fileno())
        send_exit_code(connection, code)
        _forget_the_job()  # while Snakemake starts the next
        if code:  # an error of CUDA's may have spoilt this process
            return code
    return 0


def _forget_the_job() -> None:
    """Leave nothing that would bear on the next job's log, figures or bytes."""
    logger.handlers.clear()
    # Compiled blocks come back from the compiler's cache on disk.
    torch.compiler.reset()
    release_host_memory()
    with suppress(OSError):  # has Linux forget the peak of the host's memory
        Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        with suppress(AttributeError):  # the one is private, and the other recent
            torch._C._cuda_clearCublasWorkspaces()
            torch.accelerator.empty_host_cache()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
