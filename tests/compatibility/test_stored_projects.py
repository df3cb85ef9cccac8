"""Projects as commit 2e2020c left them open whole, and go on without repeating any work."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.matrix import Named, unpack
from support.oracles import stock_scores
from support.project import CHECKOUT, contents
from support.stopping import killed_after
from support.stored import SAVED, STEPS, STOPS, training_losses
from torch.testing import assert_close

import gsqflow
from gsqflow.store.output import look_at

ARCHIVE = Path(__file__).parents[1] / "support/format-3.tar.gz"
RESUME = """
from pathlib import Path
from support.matrix import Named
from support.stored import STOPS
for name, stop in STOPS.items():
    Named(Path.cwd(), name).finish(stop.job)
"""


@pytest.fixture
def folder(tmp_path):
    return unpack(ARCHIVE, tmp_path)


def test_a_finished_project_has_nothing_pending_and_opens_whole(folder):
    project = Named(folder, "finished")
    for work in (project.survey(), look_at(project.output, thorough=True)):
        assert not work.pending and not work.damage
        assert {job.name for job in work.finished} == set(work.plan.jobs)
    run = gsqflow.open_run(project.output)
    assert run.metrics["perplexity"] == project.read("metrics.json")["perplexity"]
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model", folder / "llama", windows)
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=1e-3)
    assert run.activations(1).shape == (6, 16, 32) and len(run.layers()) == 2
    assert len(run.losses(1)) == STEPS and list(run.held_out_losses(1)["step"]) == [2, 4, 6]
    weight = gsqflow.load(project.output, "float32").model.layers[1].mlp.up_proj.weight
    assert_close(weight, run.block(1).linears["mlp.up_proj"].dequantize())

    exported = contents(project.output / "model")
    project.finish()
    assert not project.computed and contents(project.output / "model") == exported


@pytest.mark.parametrize("name", STOPS)
def test_a_killed_project_goes_on_from_its_checkpoint(name, folder):
    project, stop = Named(folder, name), STOPS[name]
    work = project.survey()
    stored = {json.loads(p.read_text())["name"] for p in project.output.rglob("result.json")}
    assert {job.name for job in work.finished} == stored and not work.damage
    assert work.pending[0].name == stop.job

    # A kill that spares only the steps that are left must never come, which killed_after reports.
    with suppress(pytest.fail.Exception), killed_after(stop.stage, STEPS - SAVED):
        project.finish(stop.job)
    assert project.computed == {stop.job}, "the steps before the checkpoint were taken again"
    run = project.finish()
    assert not project.computed & stored and not project.survey().pending

    assert len(training_losses(run, stop)) == STEPS


@pytest.mark.long
def test_killed_projects_go_on_with_the_losses_of_the_release(folder):
    # MKL's own code for Intel rounds otherwise, which flips the sign of a step of Lion. It reads
    # this setting only as a process starts.
    changes = {"MKL_CBWR": "COMPATIBLE", "PYTHONPATH": f"{CHECKOUT / 'tests'}:{CHECKOUT / 'src'}"}
    subprocess.run([sys.executable, "-c", RESUME], cwd=folder, env=os.environ | changes, check=True)
    for name, released in json.loads((folder / "uninterrupted-losses.json").read_text()).items():
        losses = training_losses(gsqflow.open_run(Named(folder, name).output), STOPS[name])
        assert losses[:SAVED] == released[:SAVED], name
        # These show that weights and momenta came back. Other processors round them otherwise.
        assert losses[SAVED:] == pytest.approx(released[SAVED:], rel=1e-3), name


def test_without_its_checkpoint_a_job_takes_more_steps_than_that(folder):
    project = Named(folder, "gumbel")
    (checkpoint,) = project.output.glob(".work/checkpoints/*")
    checkpoint.unlink()
    with killed_after("gumbel", STEPS - SAVED):
        project.finish(STOPS["gumbel"].job)
