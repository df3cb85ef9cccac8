"""Projects as releases left them open whole, and go on without repeating any work."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

import pytest
from support.matrix import Named
from support.oracles import stock_scores
from support.project import CHECKOUT, contents
from support.stored import (
    CHANGED,
    FINISHED,
    HALF_FINISHED,
    LAST_LAYER,
    LOSSES,
    PROJECTS,
    SAVED,
    Stored,
    packed_layers,
    records,
    training_losses,
)
from support.tiny import read_weights
from torch.testing import assert_close
from typer.testing import CliRunner

import gsqflow
from gsqflow import cli
from gsqflow.jobs.running import RunningJob

RESUMING = [stored for stored in HALF_FINISHED if not stored.starts_again]
STARTING_AGAIN = [stored for stored in HALF_FINISHED if stored.starts_again]
# Training goes on under the release's own loss here, so that its figures can be compared.
RESUME = """
import json
from pathlib import Path
from support.stored import HALF_FINISHED
from support.matrix import Named
from gsqflow.activations.power import token_power
from gsqflow.device import set_cpu_precision
from gsqflow.jobs import running
from gsqflow.training.loss import NormalizedError

def released_error(error, outputs, targets, _shares, background=0.0):
    weights = error._channel_weights / (token_power(targets.float()) + background)
    errors = (outputs - targets.float()).square() * weights
    return errors.mean(-1).log1p().mean() if is_robust else errors.mean()

NormalizedError.__call__ = released_error
# On the processor that recorded them, `auto` meant bfloat16.
running.set_cpu_precision = lambda name: set_cpu_precision(name.replace("auto", "bfloat16"))
for stored in HALF_FINISHED:
    if not stored.starts_again:
        project = Named(Path.cwd() / str(stored), stored.name)
        config = json.loads((project.output / "manifest.json").read_text())["config"]
        is_robust = config["gumbel"].get("loss") == "robust"
        project.finish(stored.killed)
"""


def command(project, *words):
    with chdir(project.folder):
        result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def variants_of(project, stored):
    return [Named(project.folder, stored.name, name) for name in stored.variants] or [project]


def finish_counting_steps(project, job):
    """Run up to `job`, and return how many steps of training that took."""
    with patch.object(RunningJob, "after_step", autospec=True) as after_step:
        project.finish(job)
    return after_step.call_count


@pytest.mark.parametrize("source", ["config", pytest.param("output", marks=pytest.mark.long)])
@pytest.mark.parametrize("stored", [*PROJECTS, CHANGED], ids=str)
def test_it_gets_a_report(stored, source, tmp_path):
    project = stored.unpack(tmp_path)
    command(project, "report", getattr(project, source))
    for variant in variants_of(project, stored):
        assert "<html" in (variant.output / "report.html").read_text()


@pytest.mark.parametrize("source", ["config", "output"])
@pytest.mark.parametrize("stored", PROJECTS, ids=str)
def test_it_opens_through_status_and_the_api(stored, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = stored.unpack(tmp_path)
    path, before = getattr(project, source), contents(project.output)
    for variant in variants_of(project, stored):
        chosen = ["--variant", variant.variant] if variant.variant else []
        status = json.loads(command(project, "status", path, "--verify", "--json", *chosen))
        run = gsqflow.open_run(path, variant.variant or None)
        results = records(variant.output)
        gone = {name for name in results if name.endswith(("/probe", "head_hessian"))}  # deleted
        if stored.starts_again and stored.killed == LAST_LAYER:
            gone = {"layers/001/hessian", "layers/001/gptq"}
        assert set(run.jobs()["name"]) == set(results) - gone
        assert {job["name"] for job in status["jobs"] if job["state"] == "done"} >= {
            name for name in results if name.endswith("/pack")
        }
        assert len(run.layers()) == sum(name.endswith("/pack") for name in results)
        for layer in run.layers()["layer"]:
            linears = run.block(layer).linears.values()
            assert linears and all(linear.dequantize().isfinite().all() for linear in linears)
        assert (status["state"] == "finished") == (not stored.killed)
        if not stored.killed:
            assert run.metrics["kl"] == variant.read("metrics.json")["kl"]
    assert contents(project.output) == before


@pytest.mark.parametrize(
    "stored, model",
    [
        (Stored(1, "config"), "model"),
        (Stored(3, "finished"), "llama"),
        (Stored(4, "default"), "llama"),
    ],
    ids=str,
)
def test_what_the_api_reads_agrees_with_the_export_in_stock_transformers(stored, model, tmp_path):
    project = stored.unpack(tmp_path)
    run = gsqflow.open_run(project.output)
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model", tmp_path / model, windows)
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=1e-3)
    assert run.activations(1).shape == (6, 16, 32)
    losses = training_losses(project.output, "layers/001/gumbel")
    assert run.losses(1)["loss"].tolist() == losses
    weight = gsqflow.load(project.output, "float32").model.layers[1].self_attn.v_proj.weight
    assert_close(weight, run.block(1).linears["self_attn.v_proj"].dequantize())


@pytest.mark.parametrize("stored", FINISHED, ids=str)
def test_a_finished_project_retrains_nothing(stored, tmp_path):
    redone = {"export", "evaluate"}  # their versions were raised
    for project in variants_of(stored.unpack(tmp_path), stored):
        packed, exported = packed_layers(project.output), contents(project.output / "export")
        weights = read_weights(project.output / "model")
        assert {job.name for job in project.survey().pending} == redone
        project.finish()
        assert project.computed == redone and not project.survey().pending
        assert packed and packed_layers(project.output) == packed
        assert_close(read_weights(project.output / "model"), weights, rtol=0, atol=0)
        assert redone or contents(project.output / "export") == exported


@pytest.mark.parametrize("stored", RESUMING, ids=str)
def test_a_killed_project_goes_on_from_its_checkpoint(stored, tmp_path):
    project = stored.unpack(tmp_path)
    results, packed = records(project.output), packed_layers(project.output)
    assert finish_counting_steps(project, stored.killed) == stored.steps - SAVED
    assert project.computed - {"fisher"} == {stored.killed}  # a stage that no release had
    assert len(training_losses(project.output, stored.killed)) == stored.steps

    project.finish()
    assert not project.computed & set(results) and not project.survey().pending
    assert packed_layers(project.output).items() >= packed.items()


@pytest.mark.parametrize("stored", STARTING_AGAIN, ids=str)
def test_what_was_begun_under_a_deleted_algorithm_starts_again(stored, tmp_path):
    project = stored.unpack(tmp_path)
    packed = packed_layers(project.output)
    assert finish_counting_steps(project, stored.killed) == stored.steps
    computed = project.computed
    if stored.killed != "distill":
        assert "layers/001/gptq" in computed

    project.finish()
    assert not any(name.startswith("layers/000") for name in computed | project.computed)
    assert not project.survey().pending
    assert packed and packed_layers(project.output).items() >= packed.items()


def test_without_its_checkpoint_a_job_takes_all_its_steps(tmp_path):
    stored = RESUMING[0]
    project = stored.unpack(tmp_path)
    (checkpoint,) = project.output.glob(".work/checkpoints/*")
    checkpoint.unlink()
    assert finish_counting_steps(project, stored.killed) == stored.steps


@pytest.mark.long
def test_killed_projects_go_on_with_the_losses_of_the_release(tmp_path):
    projects = {stored: stored.unpack(tmp_path / str(stored)) for stored in RESUMING}
    # MKL's own code for Intel rounds otherwise, which flips the sign of a step of Lion. It reads
    # this setting only as a process starts.
    changes = {"MKL_CBWR": "COMPATIBLE", "PYTHONPATH": f"{CHECKOUT / 'tests'}:{CHECKOUT / 'src'}"}
    environment = os.environ | changes
    subprocess.run([sys.executable, "-c", RESUME], cwd=tmp_path, env=environment, check=True)
    for stored, project in projects.items():
        released = json.loads((project.folder / LOSSES).read_text())[stored.name]
        losses = training_losses(project.output, stored.killed)
        assert losses[:SAVED] == released[:SAVED], stored
        # These show that weights and momenta came back. Other processors round them otherwise.
        soon = slice(SAVED, 2 * SAVED)
        assert losses[soon] == pytest.approx(released[soon], rel=1e-3), stored


def test_a_change_that_was_killed_at_its_start_retrains_only_the_changed_layer(tmp_path):
    project = CHANGED.unpack(tmp_path)
    first, last = (project.output / f"layers/00{n}/pack/packed.safetensors" for n in (0, 1))
    before = packed_layers(project.output)
    for path in (project.config, project.output):
        status = json.loads(command(project, "status", path, "--verify", "--json"))
        states = {job["name"]: job["state"] for job in status["jobs"]}
        assert states["layers/000/pack"] == "done" != states["layers/001/pack"]

    run = project.finish()
    assert {name for name in project.computed if "layers/000" in name} == {"layers/000/propagate"}
    assert first.read_bytes() == before[first] and last.read_bytes() != before[last]
    assert run.layers()["bits"].tolist() == [3, 4]


def test_taking_that_change_back_keeps_the_shared_layer_and_deletes_nothing(tmp_path):
    """Format 4 holds only its last config, so what an earlier one alone made can't be known."""
    project = CHANGED.unpack(tmp_path)
    before = packed_layers(project.output)
    project.config.write_text(project.config.read_text().partition("\nlayers:")[0])
    assert "layers of a config before its last" in project.survey().notices[-1]
    project.finish()
    assert "layers/000/gumbel" not in project.computed
    assert set(before.values()) <= set(contents(project.output).values())
