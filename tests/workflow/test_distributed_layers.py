"""`gpus: 2` as two CPU processes under torchrun, on gloo."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from support.direct import Direct
from support.families import make_family
from support.moments import EVERY_STEP, paused, steps_taken
from support.ports import listening_addresses

import gsqflow
from gsqflow.jobs import gpus
from gsqflow.store.layout import Layout

# The batch is uneven, and the layer has both kinds of training.
SETTINGS = {
    "gumbel": {"steps": 12, "batch": 5, "tau": [0.5, 0.5], "logit_rate": 2e-5, "clip": 1e-3},
    "hessian": {"sequences": 1},  # or GPTQ's start would beat so short a training
    "max_layers": 1,
}


@pytest.mark.long
def test_two_processes_match_one_through_a_stop_and_a_kill(tmp_path):
    for name in ("one", "two"):
        make_family(tmp_path / name / "model", "qwen3_moe", torch.float32)
    expected = Direct.around(tmp_path / "one", **SETTINGS).finish()
    project = Direct.around(tmp_path / "two", gpus=2, **SETTINGS, **EVERY_STEP)

    with paused(project, {"path": "checkpoints/layers-000-gumbel", "after": 2}) as (run, leader):
        launcher = psutil.Process(leader).parent()
        assert "torch.distributed.run" in launcher.cmdline() and len(launcher.children()) == 2
        assert listening_addresses(launcher.pid) == {"127.0.0.1"}
        os.killpg(run.pid, signal.SIGINT)
        stop = Path(psutil.Process(leader).cmdline()[-1]) / "stop"
        while not stop.exists():  # the run itself may end before its job has
            assert launcher.is_running()
            time.sleep(0.05)
        time.sleep(1)  # for the workers to notice
    run.communicate(timeout=300)
    assert project.statuses()["layers/000/gumbel"]["state"] == "stopped"

    with paused(project, {"path": "checkpoints/layers-000-expert_gumbel", "after": 4}) as (
        run,
        leader,
    ):
        team = psutil.Process(leader).parent().children()
        os.killpg(run.pid, signal.SIGKILL)
        assert not psutil.wait_procs(team, timeout=300)[1]
    project.run()
    assert steps_taken(project, 0) == list(range(1, 13))
    assert (
        "Resuming after step 4"
        in (project.output / "logs/layers/000/expert_gumbel-000.log").read_text()
    )

    actual = gsqflow.open_run(project.output)
    for stage, shard in (("gumbel", None), ("expert_gumbel", 0)):
        ours, theirs = (each.record(0, stage, shard).figures for each in (actual, expected))
        assert ours["kept"] == "trained" and ours["trained_loss"] == pytest.approx(
            theirs["trained_loss"], rel=1e-3
        )
        torch.testing.assert_close(
            *(each.tensors(0, stage, shard) for each in (actual, expected)), rtol=1e-3, atol=1e-6
        )


def test_a_job_claims_as_many_gpus_as_it_has_processes(tmp_path, monkeypatch):
    monkeypatch.setenv(gpus.SHARED_GPUS, "a b c")
    monkeypatch.setenv(gpus.VISIBLE, "")
    with gpus.claim_gpus(Layout(tmp_path), 1):
        assert os.environ[gpus.VISIBLE] == "a"
        with gpus.claim_gpus(Layout(tmp_path), 2):
            assert os.environ[gpus.VISIBLE] == "b,c"


def test_more_gpus_than_the_machine_has_are_refused(finished):
    finished.configure(gpus=3, device="auto", seed=1)
    assert "gpus is 3, but this machine shows 2" in finished.gsqflow(
        "run", ok=False, CUDA_VISIBLE_DEVICES="0,1"
    )
