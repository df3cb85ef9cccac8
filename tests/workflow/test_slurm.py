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
ONE_LAYER = {"start_layer": 1, "max_layers": 1}  # every rule, in the fewest jobs

pytestmark = pytest.mark.long


class Cluster:
    def __init__(self, first_process, folder):
        self.enter = ["nsenter", f"--target={first_process}", "-m", "-n", "-p", f"--wd={folder}"]

    def call(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True)

    def jobs(self, rule):
        """Return the rule's submissions in order, as scontrol describes them."""
        lines = self.call("scontrol", "--oneliner", "show", "job").splitlines()
        jobs = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]
        chosen = [job for job in jobs if job.get("Comment", "").startswith(f"rule_{rule}_")]
        return sorted(chosen, key=lambda job: int(job["JobId"]))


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


def test_a_run_survives_a_requeue_and_a_retry_with_the_local_bytes(cluster, finished, tmp_path):
    finished.configure(threads=8, gpus=2, **ONE_LAYER)  # what a job takes on a cluster
    finished.run()

    slurm = {"partition": "plain", "gpu_partition": "accelerated", "gpu_model": "fake"}
    project = Project.create(
        tmp_path, device="auto", threads=None, gpus=2, slurm=slurm, **ONE_LAYER, **EVERY_STEP
    )
    # What `snakemake --profile slurm` finds in the checkout.
    for name in ("Snakefile", "rules", "stages", "profiles"):
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, tmp_path / name)
    (tmp_path / "slurm").symlink_to((CHECKOUT / "slurm").readlink())
    command = [BIN / "snakemake", "--profile", "slurm", *FLAGS, "--configfile", project.config]

    with paused(project, MID_TRAINING, *cluster.enter, *command) as (run, _):
        project.config.write_text("half: [written")
        cluster.call("scontrol", "requeue", cluster.jobs("gumbel")[-1]["JobId"])
    while not (exports := cluster.jobs("export")):
        assert run.poll() is None, run.communicate()[0]
        time.sleep(0.2)
    cluster.call("scancel", exports[0]["JobId"])
    printed = run.communicate(timeout=600)[0]
    assert run.returncode == 0, printed

    assert project.export() == finished.export()
    assert project.trained_losses() == finished.trained_losses()
    assert project.read("metrics.json") == finished.read("metrics.json")
    assert steps_taken(project, 1) == STEPS
    assert [job["Restarts"] for job in cluster.jobs("gumbel")] == ["1"]
    assert cluster.jobs("gumbel")[0]["CPUs/Task"] == "8"
    assert project.read("layers/001/gumbel/result.json")["usage"]["threads"] == 4  # in each process
    first, retry = cluster.jobs("export")
    assert minutes(retry) == pytest.approx(2 * minutes(first), abs=1)
    assert megabytes(retry) == pytest.approx(2 * megabytes(first), abs=1)
    assert {job["NumNodes"] for job in cluster.jobs("gumbel")} == {"1"} and minutes(first) < 20
    for rule in ("capture", "hessian", "gptq", "gumbel", "propagate", "evaluate"):
        asked = {(job["Partition"], job["TresPerJob"]) for job in cluster.jobs(rule)}
        assert asked == {("accelerated", f"gres:gpu:fake:{2 if rule == 'gumbel' else 1}")}
    for rule in ("preflight", "tokenize", "pack", "export"):
        asked = {(job["Partition"], job.get("TresPerJob")) for job in cluster.jobs(rule)}
        assert asked == {("plain", None)}


def test_a_signal_cancels_the_jobs_without_waiting_for_the_next_check(cluster, tmp_path):
    cluster.call("scontrol", "update", "partition=plain", "state=down")  # so that the job waits
    project = Project.create(tmp_path, layers=1)
    flags = "--profile=slurm", FLAGS[0], "--slurm-init-seconds-before-status-checks=1000"
    run = project.start(*cluster.enter, BIN / "gsqflow", "run", project.config, *flags)
    while not cluster.call("squeue", "--noheader"):
        assert run.poll() is None, run.communicate()[0]
        time.sleep(0.2)
    os.killpg(run.pid, signal.SIGTERM)
    assert "The same command goes on" in run.communicate(timeout=120)[0]
    assert not cluster.call("squeue", "--noheader")
