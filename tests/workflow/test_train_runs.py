"""`train` through the real commands, and under each launcher."""

import csv
import os
import signal
import subprocess

import psutil
import pytest
import torch
from support.moments import EVERY_STEP, paused
from support.needs import ON_LOOPBACK, lacking
from support.project import BIN, contents, replay
from support.training import CURRICULUM, ON_EXAMPLES, reasoning_project, trained_weights

import gsqflow

SHORT = CURRICULUM | {"curriculum": {"stages": 1, "latents": 2}, "micro_batch": 1}


@pytest.mark.long
def test_variants_share_the_training_and_a_stage_can_be_rerun_and_inspected(tmp_path):
    project = reasoning_project(tmp_path, train=SHORT)
    assert project.run("--until", "trained") == {
        f"train/{n}" for n in ("data", "stage-0", "stage-1", "result")
    }
    trained = contents(project.output / "trained")
    assert "train/stage-1" not in project.run()
    redone = project.run("--stage", "train", "--phase", "1", command="rerun")
    assert redone == {"train/stage-1"} | replay(2)
    assert contents(project.output / "trained") == trained
    assert "held-out accuracy" in project.gsqflow("inspect", "--stage", "train", "--phase", "0")
    assert "Training loss, stage 1" in (project.output / "report.html").read_text()
    card = (project.output / "release/README.md").read_text()
    assert "trained from random weights" in card and "gsqflow.load" in card

    variants = {"two": {}, "four": {"quant": {"bits": 4}}}
    variants["plain"] = {"train": {"curriculum": {"mode": "no_latents"}}}
    project.configure(**ON_EXAMPLES, train=SHORT, variants=variants, output="sweep")
    shared = [line for line in project.gsqflow("run").splitlines() if "shared with" in line]
    assert [sum(f"train {n}" in line for line in shared) for n in (0, 1)] == [2, 1]
    with (tmp_path / "sweep/sweep.csv").open() as file:
        assert all(row["accuracy"] and row["base_accuracy"] for row in csv.DictReader(file))


@pytest.mark.parametrize("launcher", ["torchrun", "ray"])
@pytest.mark.long
def test_two_workers_match_one_through_a_kill(launcher, tmp_path):
    if (
        launcher == "ray"
        and subprocess.run(["sh", "-c", '"$@"', "sh", *ON_LOOPBACK, "true"]).returncode
    ):
        lacking("A private network needs unshare and ip")
    command = [
        *ON_LOOPBACK * (launcher == "ray"),
        BIN / "gsqflow",
        "run",
        "config.yaml",
        "--until",
        "trained",
    ]
    one = reasoning_project(tmp_path / "one", "float32", train=SHORT)
    expected = one.finish("train/result")
    team = SHORT | {"gpus": 2, "launcher": launcher}
    two = reasoning_project(tmp_path / "two", "float32", train=team, **EVERY_STEP)

    moment = {"path": r"checkpoints/train-stage-1-\w+\.safetensors", "after": 2}
    with paused(two, moment, *command) as (run, leader):
        worker = psutil.Process(leader)
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        assert psutil.wait_procs([worker], timeout=300)[0]
    two.call(*command)
    assert "Resuming after step 2" in (two.output / "logs/train/stage-1.log").read_text()

    for stage in (0, 1):
        runs = gsqflow.open_run(two.output), expected
        curves = (torch.tensor(each.training(stage).to_numpy()) for each in runs)
        torch.testing.assert_close(*curves, rtol=1e-4, atol=0, equal_nan=True)
    torch.testing.assert_close(trained_weights(two), trained_weights(one), rtol=0, atol=1e-4)
