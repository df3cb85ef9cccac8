"""Distillation by two CPU processes under FSDP, from each launcher."""

import os
import signal
import subprocess

import psutil
import pytest
import torch
from support.direct import Direct
from support.families import make_family
from support.moments import EVERY_STEP, paused
from support.needs import ON_LOOPBACK, lacking
from support.ports import attempts_to_leave, listening_addresses
from support.project import BIN

import gsqflow

SETTINGS = {"gumbel": {"steps": 0}, "data": {"held_out": 3}, "hessian": {"sequential": False}}
DISTILL = {"steps": 6, "batch": 4, "micro_batch": 1, "validation_steps": 2, "clip": 0.01}


@pytest.mark.parametrize(
    ("launcher", "family", "changes"),
    [
        ("torchrun", "qwen3_moe", {"train": "codes", "losses": {"hidden": 0.1}}),
        ("ray", "llama", {"teacher": "cached"}),
    ],
)
@pytest.mark.long
def test_two_workers_match_one_through_a_kill(launcher, family, changes, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")  # as a cluster's modules may have it
    monkeypatch.setenv("SLURM_CONF", os.devnull)  # or scontrol, which Snakemake calls, asks DNS
    command = [
        *(ON_LOOPBACK if launcher == "ray" else []),
        BIN / "gsqflow",
        "run",
        "config.yaml",
    ]
    if (
        launcher == "ray"
        and subprocess.run(["sh", "-c", '"$@"', "sh", *ON_LOOPBACK, "true"]).returncode
    ):
        lacking("A private network needs unshare and ip")
    for name in ("one", "two"):
        make_family(tmp_path / name / "model", family, torch.float32)
    expected = Direct.around(tmp_path / "one", distill=DISTILL | changes, **SETTINGS).finish(
        "distill"
    )
    team = DISTILL | changes | {"gpus": 2, "launcher": launcher}
    project = Direct.around(tmp_path / "two", distill=team, **SETTINGS, **EVERY_STEP)
    project.finish("layers/001/pack")

    # The fourth step's parts are written, and the checkpoint still names those of the third.
    moment = {"path": r"checkpoints/distill-\w+\.safetensors", "after": 3}
    with paused(project, moment, *command) as (run, leader):
        (parts,) = project.output.glob(".work/checkpoints/distill-parts-*")
        assert {path.stem for path in parts.iterdir()} == {"3-0", "3-1", "4-0", "4-1"}
        worker = psutil.Process(leader)
        assert listening_addresses(run.pid) == {"127.0.0.1"}
        assert launcher != "ray" or attempts_to_leave(run.pid) == 0
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        assert psutil.wait_procs([worker], timeout=300)[0]
    project.call(*command)
    assert "Resuming after step 3" in (project.output / "logs/distill.log").read_text()
    assert not parts.exists()

    actual = gsqflow.open_run(project.output)
    curves = (torch.tensor(each.distillation().to_numpy()) for each in (actual, expected))
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0, equal_nan=True)
    ours, alone = (
        Direct(tmp_path / name).read("distill/result.json")["figures"] for name in ("two", "one")
    )
    assert (ours["kept"], ours["rate"]) == ("distilled", alone["rate"])
    for layer in (0, 1):
        blocks = (each.block(layer, "distill").tensors() for each in (actual, expected))
        torch.testing.assert_close(*blocks, rtol=1e-3, atol=0)
