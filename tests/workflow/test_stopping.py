"""Runs that hang for ever, and are sent a signal. They must end, and leave no process behind."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.direct import Direct
from support.moments import EVERY_STEP, paused
from support.project import Project

from gsqflow.driver.stopping import ECHO_SECONDS
from gsqflow.jobs.running import RunningJob
from gsqflow.jobs.signals import StopSignals
from gsqflow.planning.graph.texts import CONVERSE
from gsqflow.store.manifest import require_manifest
from gsqflow.store.status import JobStatus

FIRST_JOB = {"path": r"logs/preflight\.json$"}
NO_JOB_YET = {"path": r"manifest\.json$"}


def is_there(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop(run, send, *numbers):
    """Send the signals, and wait until the run and all that it started are gone."""
    everyone = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    assert any(each.name() == "sleep" for each in everyone if is_there(each))
    for place, number in enumerate(numbers):
        time.sleep((ECHO_SECONDS + 1) * bool(place))
        send(run.pid, number)
    deadline = time.monotonic() + 120  # in place of "for ever"
    try:
        while left := list(filter(is_there, everyone)):
            assert time.monotonic() < deadline, [each.cmdline() for each in left]
            time.sleep(0.02)
    finally:
        for each in filter(is_there, everyone):
            each.kill()
    printed = run.communicate(timeout=120)[0]
    assert run.returncode and "Traceback" not in printed, printed
    return printed


@pytest.mark.parametrize(
    ("where", "send", "number"),
    [
        ("a program", os.kill, signal.SIGTERM),
        ("a thread", os.killpg, signal.SIGINT),
        pytest.param("native code", os.kill, signal.SIGTERM, marks=pytest.mark.long),
    ],
)
def test_a_job_with_nothing_to_save_is_ended(where, send, number, tmp_path):
    project = Project.create(tmp_path, layers=1)
    with paused(project, FIRST_JOB | {"hang_in": where}) as (run, _):
        printed = stop(run, send, number)
    assert project.attempts()[-1]["status"] == "interrupted" and "was killed" not in printed


def test_a_run_is_ended_before_its_first_job(tmp_path):
    """As while it hashes or downloads the model, which it does in threads."""
    project = Project.create(tmp_path, layers=1)
    with paused(project, NO_JOB_YET | {"hang_in": "a thread"}) as (run, _):
        stop(run, os.kill, signal.SIGTERM)


@pytest.mark.long
def test_a_second_ctrl_c_gives_up_on_a_checkpoint(tmp_path):
    project = Project.create(tmp_path, layers=1, **EVERY_STEP)
    moment = {"path": "checkpoints/layers-000-gumbel", "hang_in": "a program"}
    with paused(project, moment) as (run, _):
        stop(run, os.killpg, signal.SIGINT, signal.SIGINT)


@pytest.mark.parametrize(
    ("name", "is_put_off"), [("conversations/calibration", False), ("layers/000/gumbel", True)]
)
def test_only_training_puts_off_a_stop_and_conversations_are_saved_at_each_step(
    name, is_put_off, tmp_path, monkeypatch
):
    """Their next step may never end, as when a server stalls."""
    monkeypatch.chdir(tmp_path)
    (project := Direct.create(tmp_path, layers=1)).finish("layers/000/gptq")
    work, deferred = project.survey(), []
    job = work.plan.jobs.get(name) or replace(work.plan.jobs["preflight"], declaration=CONVERSE)
    signals = StopSignals(lambda: deferred.append(True))
    status = JobStatus(key=job.key, attempt=1)
    running = RunningJob(require_manifest(work.layout), job, work.layout, status, signals)
    state = SimpleNamespace(
        steps=2, steps_done=1, gather=lambda: {"steps_done": torch.tensor(1)}, own_parts=dict
    )
    running.resume(state)
    assert not deferred
    running.after_step(state)
    assert bool(deferred) == is_put_off != work.layout.checkpoints(job)[0].exists()
