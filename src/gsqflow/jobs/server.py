"""A fork server: it imports torch and transformers once, and forks processes for the jobs.

A fork takes longer than many of a layer's jobs do, so a process that has finished one of those
runs the next job too. A GPU's jobs share a process of their own: see gpu_worker.py.

The server itself must only import. After one parallel tensor operation, forks would hang.
"""

import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from select import select

from gsqflow.jobs.gpus import SHARED_GPUS
from gsqflow.jobs.imports import long_imports
from gsqflow.jobs.protocol import (
    IDLE,
    LIFELINE,
    SOCKET_VARIABLE,
    connections,
    fork,
    receive_job,
    send_exit_code,
)
from gsqflow.jobs.scripts import SNAKEMAKE_FOLDER
from gsqflow.jobs.signals import handle_stop_signals

ENVIRONMENT = {
    # glibc otherwise returns each large tensor's pages, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # Larger ones come from the system, and in huge pages take an eighth of the time to fill.
    "THP_MEM_ALLOC_ENABLE": "1",
    # A thread that spins for long keeps the core from the one that it waits for, whenever another
    # program has taken that one's core.
    "GOMP_SPINCOUNT": "3000",
    # transformers would start threads for each block that it loads, each with a heap of its own.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
}


@contextmanager
def fork_server(stages: Path, family: str) -> Iterator[None]:
    """Start a server for the jobs of this process. They queue until its imports are done."""
    SNAKEMAKE_FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gsqflow-", dir=SNAKEMAKE_FOLDER) as private:
        address = os.path.relpath(Path(private) / "socket")  # which may have 107 bytes at most
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(address)
            except OSError:  # a file system without sockets; jobs then run unaided
                yield
                return
            listener.listen()
            arguments = [str(listener.fileno()), str(stages), family]
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=ENVIRONMENT | os.environ,
            )
        os.environ[SOCKET_VARIABLE] = address
        try:
            yield
        finally:
            del os.environ[SOCKET_VARIABLE]
            server.kill()
            server.communicate()


def serve(listener: socket.socket, stages: Path, family: str) -> None:
    """Import, start a worker for each GPU, and fork a process for each job until the run ends."""
    handle_stop_signals(signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    folder = Path(listener.getsockname()).parent
    if not _preload(stages, family):
        return
    for number, gpu in enumerate(os.environ.get(SHARED_GPUS, "").split()):
        _start_gpu_worker(listener, folder, number, gpu)
    signal.signal(signal.SIGCHLD, _reap)
    for connection in connections(listener):
        fork(partial(_become_job, listener, connection, folder))
    shutil.rmtree(folder, ignore_errors=True)  # the run was killed, and couldn't do this


def _reap(*_: object) -> None:
    """Wait for the jobs that have ended. With SIGCHLD ignored, `time` would miss their CPU time."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _start_gpu_worker(server: socket.socket, folder: Path, number: int, gpu: str) -> None:
    from gsqflow.jobs.gpu_worker import address_of, work

    def replace_while_it_fails() -> int:
        server.close()
        while os.waitpid(fork(lambda: work(listener, gpu)), 0)[1]:
            pass
        return 0

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address_of(folder, number))
        listener.listen()
        fork(replace_while_it_fails)


@long_imports()
def _preload(stages: Path, family: str) -> bool:
    """Import what jobs need. Return whether a fork can then still use the GPU, if any."""
    import torch
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    import gsqflow.formats.cpu_kernels
    import gsqflow.jobs.gpu_worker  # noqa: F401
    from gsqflow.models.skeleton import compile_renamings

    for script in stages.glob("*.py"):
        runpy.run_path(str(script))
    with suppress(KeyError):  # the first job explains an unknown family
        MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[family]]
    compile_renamings(family)
    if os.environ.get(SHARED_GPUS):
        with suppress(ImportError):  # each job would hash Triton's files, for most of a second
            from triton.runtime.cache import triton_key

            triton_key()
    # Only a private call knows of every use of the driver. The public one knows of most.
    return os.waitpid(fork(lambda: int(torch.cuda._is_in_bad_fork())), 0)[1] == 0


def _become_job(listener: socket.socket, connection: socket.socket, folder: Path) -> int:
    """Run the job that a client sends, and after a layer's job the next one too."""
    from gsqflow.jobs.gpu_worker import run_job
    from gsqflow.jobs.reuse import forget_the_job, one_job

    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a job waits for the programs that it starts
    while (arguments := receive_job(connection)) is not None:
        with one_job(connection):
            code = run_job(arguments, folder)
        # Before the exit code is sent, or the next client could come too early.
        idle = _listen(folder / IDLE) if not code and _may_go_on(arguments) else None
        with connection:
            send_exit_code(connection, code)
        if not idle:
            return code
        forget_the_job()
        with idle:
            if LIFELINE in select([idle.fileno(), LIFELINE], [], [])[0]:
                return 0
            connection = idle.accept()[0]
            (folder / IDLE).unlink(missing_ok=True)  # any further client turns to the server
    return 1


def _may_go_on(arguments: list[str]) -> bool:
    """A layer's jobs are many and alike. Others may change the process, as claiming a GPU does."""
    from gsqflow.jobs.execute import parse
    from gsqflow.store.layout import Layout
    from gsqflow.store.tickets import read_ticket

    options = parse(arguments)
    job = read_ticket(Layout(options.output), options.key)
    return job is not None and job.layer is not None and not os.environ.get(SHARED_GPUS)


def _listen(address: Path) -> socket.socket | None:
    """Return nothing if the address is taken, since one idle process is enough."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(address))
        listener.listen()
    except OSError:
        listener.close()
        return None
    return listener


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
