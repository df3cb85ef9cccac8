"""One of the processes that torchrun or Ray starts for a job."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed

from gsqflow.device import choose_device
from gsqflow.errors import GsqflowError
from gsqflow.files import write_json
from gsqflow.jobs.logs import Warnings, cause_of, log_to
from gsqflow.jobs.meeting import (
    BACKENDS,
    OUTCOME,
    PATIENCE,
    STOP,
    UNSAVED,
    end_with_the_job,
    on_request,
)
from gsqflow.jobs.running import RunningJob
from gsqflow.jobs.signals import Stopped, StopSignals, handle_stop_signals
from gsqflow.log import logger
from gsqflow.process_group import ProcessGroup
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.status import JobStatus
from gsqflow.store.tickets import read_ticket


def work(
    script: Path, layout: Layout, key: str, process_group: ProcessGroup, meeting: Path
) -> dict[str, Any]:
    """Run this rank's part of the job, and return the outcome, which only rank 0 has.

    A Ray cluster has formed the process group and chosen the GPU by now. On one machine, we do.
    """
    manifest, signals = require_manifest(layout), StopSignals((meeting / UNSAVED).touch)
    on_a_cluster = distributed.is_initialized()
    if (job := read_ticket(layout, key)) is None:
        raise Stopped
    if threading.current_thread() is threading.main_thread():  # as it is not in Ray's workers
        handle_stop_signals(signals.note)
        threading.Thread(target=end_with_the_job, daemon=True).start()
    on_request(meeting / STOP, signals.note)
    status = JobStatus(key=key, attempt=manifest.attempts[-1].number)
    log_to(layout.log(job))
    if process_group.is_rank_zero:
        logger.addHandler(Warnings(status, lambda: status.save(layout, job)))
    else:
        logger.setLevel(logging.ERROR)

    on_gpu = manifest.config.device != "cpu" and torch.cuda.is_available()
    if on_a_cluster:
        device = choose_device(manifest.config.device, torch.cuda.current_device() if on_gpu else 0)
    else:
        device = _join(manifest.config.device, on_gpu, process_group, meeting)
    running = RunningJob(manifest, job, layout, status, signals, process_group)
    metrics, usage = running.run_stage(script, device)
    process_group.any(True)  # no process leaves while another still needs it
    if not on_a_cluster:
        distributed.destroy_process_group()
    outcome = {
        "metrics": metrics,
        "warnings": status.warnings,
        "earlier_seconds": running.earlier_seconds,
        "usage": usage.model_dump(),
    }
    return outcome if process_group.is_rank_zero else {}


def _join(setting: str, on_gpu: bool, process_group: ProcessGroup, meeting: Path) -> torch.device:
    if on_gpu and torch.cuda.device_count() < process_group.size:
        raise GsqflowError(
            f"gpus is {process_group.size}, but this job has {torch.cuda.device_count()}."
        )
    device = choose_device(setting, process_group.rank)
    distributed.init_process_group(
        BACKENDS[on_gpu],
        store=distributed.FileStore(str(meeting / "store"), process_group.size),
        rank=process_group.rank,
        world_size=process_group.size,
        timeout=PATIENCE,
    )
    return device


def main(script: str, output: str, key: str, threads: str, folder: str) -> int:
    process_group = ProcessGroup(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    layout, meeting = Layout(Path(output)), Path(folder)
    torch.set_num_threads(int(threads))
    try:
        outcome, code = work(Path(script), layout, key, process_group, meeting), 0
    except Stopped:
        outcome, code = {"stopped": True}, 0
    except Exception as error:
        logger.exception("Process %d failed", process_group.rank)
        outcome, code = {"error": cause_of(error, layout)}, 1
    write_json(meeting / f"{OUTCOME}-{process_group.rank}", outcome, durable=False)
    return code
