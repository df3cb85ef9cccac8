"""A real disk of a few megabytes, which fills up during a run."""

import os
import signal
import subprocess
from contextlib import suppress

import pytest
from support.moments import paused, publishing
from support.needs import lacking
from support.project import Project


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]
    if subprocess.run(command, capture_output=True).returncode:
        lacking("Mounting a disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("is_killed", [False, True])  # as by SIGBUS, in a memory-mapped file
def test_a_full_disk_is_named_although_no_job_can_write_of_it(is_killed, small_disk, tmp_path):
    project = Project.create(tmp_path, layers=1, output=str(small_disk / "out"))
    with paused(project, publishing("preflight")) as (run, job):
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(64 << 20))
        if is_killed:
            os.kill(job, signal.SIGKILL)
    printed = run.communicate(timeout=120)[0]
    assert run.returncode == 1 and f"The disk that holds {small_disk / 'out'} is full" in printed
    assert "was killed" not in printed and "Traceback" not in printed
