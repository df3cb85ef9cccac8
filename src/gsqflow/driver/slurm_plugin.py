"""What Snakemake's Slurm plugin lacks. pyproject.toml bounds its versions.

The plugin waits for ever for a job whose state it doesn't know to be final, or that it isn't told
of. So a job has also ended once Slurm's queue no longer holds it, whatever its state.
"""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

SECONDS_GONE = 30  # for the accounting and the shared file system to catch up


def mend_plugin() -> None:
    import snakemake_executor_plugin_slurm as plugin

    _mend_states(plugin)
    _mend_waiting(plugin.Executor)
    _mend_gres(plugin)


def _mend_states(plugin: Any) -> None:
    query = plugin.query_job_status

    async def query_plain_states(*arguments: Any) -> tuple[dict[str, str], float]:
        """sacct says "CANCELLED by 1000". A failed query has the plugin forget all jobs."""
        states, seconds = await query(*arguments)
        plain = {job: state.partition(" ")[0].rstrip("+") for job, state in (states or {}).items()}
        return plain, seconds or 0.0

    plugin.query_job_status = query_plain_states


def _mend_waiting(executor_type: Any) -> None:
    check, gone_since = executor_type.check_active_jobs, dict[str, float]()
    being_checked: list[Any] = []  # which the plugin takes off its list meanwhile

    async def check_the_queue_too(executor: Any, jobs: list[Any]) -> AsyncIterator[Any]:
        being_checked[:] = jobs
        awaited = [job async for job in check(executor, jobs)]
        queued, now = _queued(executor) if awaited else None, time.monotonic()
        for job in awaited:
            if queued is None or job.external_jobid in queued:
                gone_since.pop(job.external_jobid, None)
                yield job
            elif now - gone_since.setdefault(job.external_jobid, now) < SECONDS_GONE:
                yield job
            elif job.job.output and all(Path(path).exists() for path in job.job.output):
                executor.report_job_success(job)
            else:
                message = f"Slurm's job {job.external_jobid} has ended without a result. "
                executor.report_job_error(job, msg=message)

    def cancel_at_once(executor: Any) -> None:
        """The plugin misses jobs that it is submitting or checking, and sleeps for minutes."""
        executor.wait = False
        executor._job_submission_executor.shutdown(cancel_futures=True)
        jobs = {job.external_jobid: job for job in (*executor.active_jobs, *being_checked)}
        executor.cancel_jobs(list(jobs.values()))
        shutil.rmtree(executor.tmpdir, ignore_errors=True)

    executor_type.check_active_jobs = check_the_queue_too
    executor_type.cancel = cancel_at_once


def _queued(executor: Any) -> set[str] | None:
    """Return the ids of the run's jobs that wait or run, or None if Slurm doesn't answer."""
    command = ["squeue", "--all", "--array", "--noheader", "--format=%i"]
    command += [f"--name={executor.run_uuid}"]
    command += ["--clusters=all"] if executor._submitted_job_clusters else []
    # The user's own defaults for squeue could hide some.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else set(done.stdout.split())


def _mend_gres(plugin: Any) -> None:
    checked = plugin.set_gres_string

    def with_hyphens(job: Any) -> str:
        """The plugin refuses a type such as a100-sxm4-80gb, in `gres` and in `gpu_model` alike."""
        gres, model = job.resources.get("gres"), job.resources.get("gpu_model")
        if gres and "-" in gres:
            return f" --gres={shlex.quote(gres)}"
        if model and "-" in model:
            return f" --gpus={shlex.quote(model)}:{job.resources.get('gpu', 1)}"
        return checked(job)

    plugin.set_gres_string = with_hyphens
