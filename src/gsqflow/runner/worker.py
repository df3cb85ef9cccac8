"""One of the processes that torchrun starts for a job."""

import logging
import os
import runpy
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path
from select import select
from typing import Any

import torch
import torch.distributed as distributed

from gsqflow.device import choose_device
from gsqflow.errors import GsqflowError
from gsqflow.files import write_json
from gsqflow.quant.team import Team
from gsqflow.runner.context import Context
from gsqflow.runner.execute import job_with_key
from gsqflow.runner.logs import Warnings, cause_of, log_to
from gsqflow.runner.signals import Stopped, StopSignals
from gsqflow.runner.torchrun import OUTCOME, POLL_SECONDS, STOP
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.status import JobStatus

logger = logging.getLogger("gsqflow")

# The others wait for as long as the leader takes to write a checkpoint.
PATIENCE = timedelta(hours=2)


def work(script: Path, layout: Layout, key: str, team: Team, meeting: Path) -> dict[str, Any]:
    manifest, signals = require_manifest(layout), StopSignals()
    if (job := job_with_key(manifest, key)) is None:
        raise Stopped
    signals.install()
    threading.Thread(target=_watch, args=[meeting / STOP], daemon=True).start()
    status = JobStatus(key=key, attempt=manifest.attempts[-1].number)
    log_to(layout.log(job))
    if team.leads:
        logger.addHandler(Warnings(status, lambda: status.save(layout, job)))
    else:
        logger.setLevel(logging.ERROR)

    on_gpu = manifest.config.device != "cpu" and torch.cuda.is_available()
    if on_gpu and torch.cuda.device_count() < team.size:
        raise GsqflowError(f"gpus is {team.size}, but this job has {torch.cuda.device_count()}.")
    device = choose_device(manifest.config.device, team.rank)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
        store=distributed.FileStore(str(meeting / "store"), team.size),
        rank=team.rank,
        world_size=team.size,
        timeout=PATIENCE,
    )
    context = Context(manifest, job, layout, status, device, signals, team)
    figures = runpy.run_path(str(script))["run"](context)
    team.any(True)  # no process leaves while another still needs it
    distributed.destroy_process_group()
    outcome = {
        "figures": figures,
        "warnings": status.warnings,
        "earlier_seconds": context.earlier_seconds,
        "usage": context.usage().model_dump(),
    }
    return outcome if team.leads else {}


def _watch(stop: Path) -> None:
    """Pass a request to stop on as a signal, and end at once if the job's own process has gone."""
    asked = False
    while not select([sys.stdin], [], [], POLL_SECONDS)[0]:
        if not asked and (asked := stop.exists()):
            os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)


def main(script: str, output: str, key: str, threads: str, folder: str) -> int:
    team = Team(int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]))
    layout, meeting = Layout(Path(output)), Path(folder)
    torch.set_num_threads(int(threads))
    try:
        outcome, code = work(Path(script), layout, key, team, meeting), 0
    except Stopped:
        outcome, code = {"stopped": True}, 0
    except Exception as error:
        logger.exception("Process %d failed", team.rank)
        outcome, code = {"error": cause_of(error, layout)}, 1
    write_json(meeting / f"{OUTCOME}-{team.rank}", outcome, durable=False)
    return code


if __name__ == "__main__":
    # Without the usual cleanup, which can wait for ever on a process that has failed.
    os._exit(main(*sys.argv[1:]))
