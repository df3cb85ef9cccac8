"""The real Slurm plugin, mended, with stand-ins for Slurm's commands."""

import asyncio
import contextlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import snakemake_executor_plugin_slurm as plugin

from gsqflow.driver import slurm_plugin


class Slurm:
    """Job 7 of a run, as the plugin's executor sees it."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self.ended = folder, monkeypatch, []
        self.stamp = folder / "key.done"
        self.job = SimpleNamespace(
            external_jobid="7", aux={}, job=SimpleNamespace(output=[str(self.stamp)])
        )
        settings = SimpleNamespace(
            init_seconds_before_status_checks=1,
            status_attempts=1,
            status_command="sacct",
            requeue=True,
            keep_successful_logs=True,
        )
        self.executor = executor = object.__new__(plugin.Executor)
        vars(executor).update(
            workflow=SimpleNamespace(executor_settings=settings),
            logger=logging.getLogger("slurm"),
            run_uuid="run",
            status_rate_limiter=contextlib.nullcontext(),
            get_status_command=lambda: "sacct",
            report_job_success=lambda job: self.ended.append("finished"),
            report_job_error=lambda job, **_: self.ended.append("failed"),
            _status_query_cycle_rows=[],
            _status_query_min_seconds=None,
            _failed_nodes=set(),
            _submitted_job_clusters=set(),
            _preemption_warning=False,
            _next_seconds_between_status_checks=1,
        )
        for name in ("calls", "failures", "total_seconds", "max_seconds"):
            setattr(executor, f"_status_query_{name}", 0)

    def program(self, name, script):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def check(self, seconds, sacct, squeue):
        """Return "waiting", "finished" or "failed", once the commands answer so."""
        self.program("sacct", sacct)
        self.program("squeue", squeue)
        self._monkeypatch.setattr(slurm_plugin, "time", SimpleNamespace(monotonic=lambda: seconds))

        async def awaited():
            return [job async for job in self.executor.check_active_jobs([self.job])]

        (outcome,) = ["waiting"] * len(asyncio.run(awaited())) + self.ended
        return outcome


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("query_job_status", "set_gres_string"):
        monkeypatch.setattr(plugin, name, getattr(plugin, name))
    monkeypatch.setattr(plugin, "Executor", type("Executor", (plugin.Executor,), {}))
    slurm_plugin.mend_plugin()
    (made := Slurm(tmp_path, monkeypatch)).program("scontrol", "true")
    return made


@pytest.mark.parametrize("state", ["CANCELLED by 1000", "CANCELLED+", "BOOT_FAIL", "DEADLINE"])
def test_a_final_state_fails_the_job_however_it_is_spelled(state, slurm):
    assert slurm.check(0, f"echo '7|{state}'", "echo 7") == "failed"


@pytest.mark.parametrize(
    "sacct",
    [
        *(f"echo '7|{state}'" for state in ("PREEMPTED", "NODE_FAIL", "REVOKED", "RUNNING")),
        "true",
        "false",
    ],
)
def test_a_job_that_has_left_the_queue_has_ended_whatever_the_accounting_says(sacct, slurm):
    assert slurm.check(0, sacct, "true") == "waiting"
    assert slurm.check(100, sacct, "echo 7") == "waiting"  # it was requeued
    assert slurm.check(200, sacct, "false") == slurm.check(300, sacct, "false") == "waiting"
    assert slurm.check(400, sacct, "echo 8") == "waiting"
    assert slurm.check(500, sacct, "echo 8") == "failed"


def test_a_job_that_has_vanished_counts_by_its_result(slurm):
    slurm.stamp.touch()
    assert [slurm.check(seconds, "true", "true") for seconds in (0, 100)] == ["waiting", "finished"]


def test_ctrl_c_cancels_every_job_without_waiting_for_the_next_check(slurm):
    slurm.program("scancel", f'echo "$@" > {slurm.folder}/cancelled')
    executor, submitted = slurm.executor, threading.Event()
    executor.active_jobs, executor._tmpdir = [], str(slurm.folder / "scripts")
    slurm.check(0, "true", "echo 7")  # the plugin has taken job 7 off its list for that

    def submit():
        submitted.set()
        threading.Event().wait(0.2)
        executor.active_jobs.append(SimpleNamespace(external_jobid="8"))

    executor._job_submission_executor = ThreadPoolExecutor(1)
    executor._job_submission_executor.submit(submit)
    submitted.wait()
    executor.cancel()  # there is no thread here that it could wait for
    assert sorted((slurm.folder / "cancelled").read_text().split()) == ["7", "8"]
