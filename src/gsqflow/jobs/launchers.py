"""Running a stage in several processes. This one keeps the job's lock, and publishes the result."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from gsqflow.errors import GsqflowError
from gsqflow.jobs.meeting import ENVIRONMENT, OUTCOME, POLL_SECONDS, STOP, UNSAVED
from gsqflow.jobs.running import RunningJob
from gsqflow.jobs.signals import Stopped
from gsqflow.stage_io.io import Metrics
from gsqflow.store.records import Usage


def _torchrun(count: int, meeting: Path) -> list[str]:
    return [
        *("torch.distributed.run", f"--nproc-per-node={count}"),
        *("--nnodes=1", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"),
        *("--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting / 'launcher'}"),
        f"--log-dir={meeting / 'logs'}",
        *("--no-python", sys.executable, "-P", "-m", "gsqflow.jobs.start_worker"),
    ]


def run_distributed(running: RunningJob, script: Path) -> tuple[Metrics, Usage]:
    job, layout, launch = running.job, running.layout, running.job.launch(running.spec.config)
    count, remote, by_ray = launch.processes, bool(launch.ray_address), launch.by_ray
    threads = max(1, torch.get_num_threads() // (1 if remote else count))
    # Other machines see only the output folder, and there the next try clears up after a kill.
    with TemporaryDirectory(prefix="gsqflow-", dir=layout.scratch(job)) as name:
        meeting = Path(name).absolute()
        running.signals.defer_if((meeting / UNSAVED).exists)  # until then, a signal kills them all
        command = [
            *(sys.executable, "-P", "-m"),
            *(["gsqflow.jobs.ray_driver"] if by_ray else _torchrun(count, meeting)),
            *map(str, (script, layout.root.absolute(), job.key, threads, meeting)),
        ]
        environment = (
            os.environ | ({} if remote else ENVIRONMENT) | {"OMP_NUM_THREADS": str(threads)}
        )
        # The workers inherit this pipe, and end when it closes: when this process ends, however.
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            env=environment,
            start_new_session=True,
        ) as launcher:
            while launcher.poll() is None:
                if running.signals.received:
                    (meeting / STOP).touch()
                with suppress(subprocess.TimeoutExpired):
                    launcher.wait(POLL_SECONDS)
        running.signals.defer()  # the result may be whole, and only needs publishing
        written = sorted(meeting.glob(f"{OUTCOME}-*"), key=lambda path: path.stat().st_mtime_ns)
        outcomes = [json.loads(path.read_text()) for path in written]

    if done := next((outcome for outcome in outcomes if "metrics" in outcome), None):
        running.status.warnings += done["warnings"]
        seconds = round(running.seconds + done["earlier_seconds"], 3)  # with the processes' start
        return done["metrics"], Usage.model_validate(done["usage"] | {"seconds": seconds})
    if running.signals.received or any(outcome.get("stopped") for outcome in outcomes):
        raise Stopped
    errors = (outcome["error"] for outcome in outcomes if "error" in outcome)
    raise GsqflowError(
        next(errors, "One of its processes was killed, most often for lack of memory.")
    )
