"""The workflow through a real Slurm, which support/slurm.sh starts for each test."""

import os
import re
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from support.moments import EVERY_STEP, MID_TRAINING, STEPS, paused, steps_taken
from support.needs import lacking
from support.project import BIN, CHECKOUT, Project

# The test cluster has no accounting database. Each further check comes ten seconds later than the
# last, so a shorter first wait only makes the second one miss the job's end.
FLAGS = ["--slurm-status-command=squeue", "--slurm-init-seconds-before-status-checks=4"]
AHEAD = ["nice", "--adjustment=-10"]
TWO_LAYERS = {"start_layer": 1, "max_layers": 2}

pytestmark = pytest.mark.long


class Cluster:
    def __init__(self, first_process, folder):
        self.enter = ["nsenter", f"--target={first_process}", "-m", "-n", "-p", f"--wd={folder}"]

    def call(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True)

    def jobs(self):
        """Return the submissions in order, as scontrol describes them."""
        lines = self.call("scontrol", "--oneliner", "show", "job").splitlines()
        jobs = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]
        return sorted((job for job in jobs if "JobId" in job), key=lambda job: int(job["JobId"]))

    def ending_with(self, rule):
        return [job for job in self.jobs() if job["Comment"].startswith(f"rule_{rule}_")]


@pytest.fixture
def cluster(tmp_path):
    script = CHECKOUT / "tests/support/slurm.sh"
    # Jobs go ahead of other tests, since one that misses a check holds the run up until the next.
    command = [*AHEAD, "bash", script, tmp_path / "slurm-logs", "sh", "-c", "echo ready; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as daemons:
        if daemons.stdout.readline() != "ready\n":
            lacking(f"Slurm can't start here: {daemons.stderr.read().strip()}")
        yield Cluster(psutil.Process(daemons.pid).children()[0].pid, tmp_path)


def minutes(job):
    hours, rest, _ = map(int, job["TimeLimit"].split(":"))
    return 60 * hours + rest


def megabytes(job):
    return int(job["MinMemoryNode"][:-1]) * {"M": 1, "G": 1024}[job["MinMemoryNode"][-1]]


def wait_for(condition, run):
    while not (found := condition()):
        assert run.poll() is None, run.communicate()[0]
        time.sleep(0.2)
    return found


def test_groups_survive_a_requeue_and_a_cancellation_with_the_local_bytes(
    cluster, finished, tmp_path
):
    finished.configure(threads=8, gpus=2, **TWO_LAYERS)  # what a job takes on a cluster
    finished.run()

    slurm = {"partition": "plain", "gpu_partition": "accelerated", "gpu_model": "fake"}
    slurm |= {"max_time": 37}
    settings = {"device": "auto", "threads": None, "gpus": 2, "keep_intermediates": False}
    # So slow that each layer takes a group, with a disk on which endless checkpoints cost nothing.
    settings |= {"hardware": {"tflops": 1.7e-5, "disk_speed": "1000TB"}}
    project = Project.create(tmp_path, slurm=slurm, **settings, **TWO_LAYERS, **EVERY_STEP)
    # What `snakemake --profile slurm` finds in the checkout.
    for name in ("Snakefile", "rules", "stages", "profiles"):
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, tmp_path / name)
    (tmp_path / "slurm").symlink_to((CHECKOUT / "slurm").readlink())
    command = [BIN / "snakemake", "--profile", "slurm", *FLAGS, "--configfile", project.config]

    with paused(project, MID_TRAINING, *cluster.enter, *command) as (run, _):
        project.config.write_text("half: [written")
        cluster.call("scontrol", "requeue", requeued := cluster.jobs()[-1]["JobId"])
    wait_for((project.output / "logs/layers/002/gumbel.log").exists, run)
    cluster.call("scancel", cluster.jobs()[-1]["JobId"])
    printed = run.communicate(timeout=600)[0]
    assert run.returncode == 0, printed

    assert project.export() == finished.export()
    assert project.trained_losses() == finished.trained_losses()
    assert project.read("metrics.json") == finished.read("metrics.json")
    assert steps_taken(project, 1) == STEPS
    assert project.read("layers/001/gumbel/result.json")["usage"]["threads"] == 4  # in each process
    for layer in ("001", "002"):  # whose groups began anew
        log = (project.output / f"logs/layers/{layer}/hessian.log").read_text()
        assert log.count("Finished in") == 1
    assert not list(project.output.glob("activations/*"))
    assert not list(project.output.glob("layers/*/hessian/*.safetensors"))

    first, retry = cluster.ending_with("evaluate")
    assert len(cluster.jobs()) == 2 + 1 and len(project.statuses()) > 16
    assert [job["JobId"] for job in cluster.jobs() if job["Restarts"] != "0"] == [requeued]
    assert minutes(first) < minutes(retry) == 37
    assert megabytes(retry) == pytest.approx(2 * megabytes(first), abs=1)
    for job in cluster.jobs():
        asked = job["Partition"], job["TresPerJob"], job["NumNodes"], job["CPUs/Task"]
        assert asked == ("accelerated", "gres:gpu:fake:2", "1", "8")


def test_the_manuals_script_goes_on_in_its_next_allocation(cluster, finished, tmp_path):
    project, page = Project.create(tmp_path, **EVERY_STEP), CHECKOUT / "docs/slurm.md"
    (script,) = re.findall(r"```sh\n(#!/bin/bash.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / "run.sh").write_text(script.replace("gsqflow run my", f"{BIN}/gsqflow run config"))
    command = [*cluster.enter, "sbatch", "--wait", "--mem=8G", "run.sh"]
    with paused(project, MID_TRAINING, *command) as (run, _):
        # As Slurm does before the time limit.
        cluster.call("scancel", "--batch", "--signal=USR1", cluster.jobs()[0]["JobId"])
    run.communicate(timeout=600)
    assert run.returncode == 0, [path.read_text() for path in tmp_path.glob("slurm-*.out")]
    assert [job["Restarts"] for job in cluster.jobs()] == ["1"]
    assert project.export() == finished.export() and steps_taken(project, 1) == STEPS


def test_a_signal_cancels_the_jobs_without_waiting_for_the_next_check(cluster, tmp_path):
    cluster.call("scontrol", "update", "partition=plain", "state=down")  # so that the job waits
    project = Project.create(tmp_path, layers=1)
    flags = "--profile=slurm", FLAGS[0], "--slurm-init-seconds-before-status-checks=1000"
    run = project.start(*cluster.enter, BIN / "gsqflow", "run", project.config, *flags)
    wait_for(lambda: cluster.call("squeue", "--noheader"), run)
    os.killpg(run.pid, signal.SIGTERM)
    assert "The same command goes on" in run.communicate(timeout=120)[0]
    assert not cluster.call("squeue", "--noheader")
