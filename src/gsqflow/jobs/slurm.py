"""A job that gsqflow has submitted to Slurm: when it must stop, and how it goes on."""

import math
import os
import subprocess
import time
from functools import cache

from gsqflow.jobs.gpus import SHARED_GPUS

# The end of a job's time is kept for a step and a checkpoint: a fifth of it, within these seconds.
LEAST_MARGIN, MOST_MARGIN = 60, 600
SECONDS_BETWEEN_QUESTIONS = 600


def job_id() -> str | None:
    """Return this job's Slurm id. A local run has none, even within the user's allocation."""
    return None if SHARED_GPUS in os.environ else os.environ.get("SLURM_JOB_ID")


def is_out_of_time(needed_seconds: float = 0) -> bool:
    # Asking anew now and then follows a changed limit, and outlasts a controller that was away.
    job, now = job_id(), time.time()
    period = now // SECONDS_BETWEEN_QUESTIONS
    return job is not None and now + needed_seconds >= _time_to_stop(job, period)


def requeue() -> None:
    """Have Slurm start this job anew. Snakemake goes on waiting for it, and counts no failure."""
    _ask("scontrol", "requeue", str(job_id()))


@cache
def _time_to_stop(job: str, _period: float) -> float:
    times = (_ask("squeue", "--noheader", f"--jobs={job}", "--format=%S %e") or "").split()
    if len(times) != 2 or not all(map(str.isdigit, times)):  # it has no limit, or Slurm is away
        return math.inf
    start, end = map(int, times)
    return end - min(MOST_MARGIN, max(LEAST_MARGIN, (end - start) / 5))


def _ask(*command: str) -> str | None:
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        return subprocess.check_output(command, text=True, env=environment, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
