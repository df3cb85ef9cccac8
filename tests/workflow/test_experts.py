"""A mixture of experts and streamed text, through the real commands."""

import json
import os
import signal

import pytest
from recipes import stand_in
from support.direct import Direct
from support.families import make_family
from support.moments import EVERY_STEP, paused
from support.project import BIN, Project

SETTINGS = {"experts": {"shards": 2}, "gumbel": {"steps": 6}, "export": ["hf", "dense"]}


@pytest.mark.long
def test_shards_run_side_by_side_survive_a_kill_and_can_be_redone_alone(tmp_path):
    for name in ("serial", "killed"):
        make_family(tmp_path / name / "model", "granitemoe")
    serial = Direct.around(tmp_path / "serial", **SETTINGS)
    serial.finish()
    project = Direct.around(tmp_path / "killed", **SETTINGS, **EVERY_STEP)
    assert "can't unpack granitemoe's experts" in project.gsqflow("plan")

    moment = {"path": "checkpoints/layers-001-expert_gumbel-001", "after": 3}
    with paused(project, moment, BIN / "gsqflow", "run", project.config, "--cores", "2") as (
        run,
        _,
    ):
        os.killpg(run.pid, signal.SIGKILL)
        run.communicate()
    assert "stopped" in project.gsqflow("status")
    project.run("--cores", "2")
    assert (
        "Resuming after step 3"
        in (project.output / "logs/layers/001/expert_gumbel-001.log").read_text()
    )
    assert project.export() == serial.export()
    assert project.printed.count("`gsqflow.load`") == 2  # planning and the summary
    assert not list(project.output.glob("activations/*"))

    shard = ["--layer", "0", "--stage", "expert_gumbel", "--shard", "1"]
    redone = project.run(*shard, command="rerun")
    assert redone == {"capture", "layers/000/route", "layers/000/expert_gumbel-001"}
    assert project.export() == serial.export()
    (shown,) = json.loads(project.gsqflow("inspect", *shard, "--json"))
    assert shown["details"]["linears"]["down_proj"]["shape"] == [2, 64, 96]
    assert len(shown["details"]["loss_curve"]) == 6


def test_a_dry_run_of_61_layers_in_16_shards_has_every_job(tmp_path):
    recipe = stand_in("kimi-k2.5", tmp_path, include=[])
    printed = Project(tmp_path).call(BIN / "gsqflow", "run", recipe, "-n")
    assert printed.count("rule expert_gumbel:") == 60 * 16
    assert printed.count("rule pack:") == 61
    assert printed.count("rule tokenize_streamed:") == 2 and "rule tokenize:" not in printed
