"""A process that stays on one GPU and runs its jobs in turn, so that CUDA starts only once.

The kernels that it has compiled and loaded stay too. After any failure it is replaced.
"""

import os
import socket
from pathlib import Path

from gsqflow.jobs.execute import execute, parse
from gsqflow.jobs.gpus import SHARED_GPUS, claim_gpus
from gsqflow.jobs.protocol import (
    connections,
    receive_job,
    send_exit_code,
    send_job,
)
from gsqflow.jobs.reuse import forget_the_job, one_job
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
    for connection in connections(listener):
        if (arguments := receive_job(connection)) is None:
            continue
        with one_job(connection):
            code = execute(arguments)
        send_exit_code(connection, code)
        forget_the_job()  # while Snakemake starts the next
        if code:  # an error of CUDA's may have spoilt this process
            return code
    return 0
