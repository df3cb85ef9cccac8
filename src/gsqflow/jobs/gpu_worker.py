"""A process that stays on one GPU and runs its jobs in turn, so that CUDA starts only once.

The kernels that it has compiled and loaded stay too. After any failure it is replaced.
"""

import logging
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch

from gsqflow.device import release_host_memory
from gsqflow.jobs.client import LIFELINE, read_request, run_on_server
from gsqflow.jobs.execute import execute, parse
from gsqflow.jobs.gpus import SHARED_GPUS, claim_gpus
from gsqflow.jobs.signals import STOP_SIGNALS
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
                code = run_on_server(address_of(folder, number), arguments)
            if code is not None:
                return code
    return execute(arguments)


def work(listener: socket.socket, gpu: str) -> int:
    """Run jobs until one fails or the run ends."""
    os.environ.update({VISIBLE: gpu, SHARED_GPUS: ""})  # whoever sends a job has claimed the GPU
    while LIFELINE not in select.select([listener.fileno(), LIFELINE], [], [])[0]:
        with listener.accept()[0] as connection:
            if (arguments := read_request(connection)) is None:
                continue
            code = _run_watched(arguments, connection)
            with suppress(OSError):
                connection.sendall(bytes([code]))
        _forget_the_job()  # while Snakemake starts the next
        if code:  # an error of CUDA's may have spoilt this process
            return code
    return 0


def _run_watched(arguments: list[str], connection: socket.socket) -> int:
    """Run a job, and stop it if its sender asks or the run goes away."""
    ended, alive = os.pipe()

    def watch() -> None:
        if ended not in select.select([ended, connection.fileno(), LIFELINE], [], [])[0]:
            os.kill(os.getpid(), signal.SIGTERM)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    errors = os.dup(sys.stderr.fileno())
    code = execute(arguments)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.close(alive)
    watcher.join()
    os.dup2(errors, sys.stderr.fileno())
    os.close(errors)
    os.close(ended)
    return code


def _forget_the_job() -> None:
    """Leave nothing that would bear on the next job's log, figures or bytes."""
    logging.getLogger("gsqflow").handlers.clear()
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
