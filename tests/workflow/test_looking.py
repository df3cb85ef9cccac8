import json
import os
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from support.project import Project
from typer.testing import CliRunner

import gsqflow
from gsqflow import machine
from gsqflow.cli import app
from gsqflow.commands.inspect import describe_activations
from gsqflow.errors import GsqflowError
from gsqflow.files import size_on_disk
from gsqflow.jobs import gpus
from gsqflow.store.layout import Layout


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def report(*arguments):
    return json.loads(call(*arguments, "--json"))


def test_plan_predicts_the_run_from_config_json_alone(baseline, tmp_path, monkeypatch):
    project = Project.create(tmp_path)
    (tmp_path / "model/model.safetensors").unlink()
    monkeypatch.chdir(tmp_path)
    plan, metrics = report("plan", project.config), baseline.read("metrics.json")
    assert plan["jobs_to_run"] == len(baseline.statuses())
    assert plan["bits_per_weight"] == metrics["bits_per_weight"]
    # The rest is the files' headers, which only a tiny model notices.
    assert plan["model_bytes"] == pytest.approx(metrics["model_bytes"], rel=0.1)
    layers = sum(row["disk_bytes"] for row in plan["stages"] if row["stage"] != "export")
    stored = sum(size_on_disk(baseline.output / name) for name in ("layers", "fisher"))
    assert layers == pytest.approx(stored, rel=0.1)
    assert "2.500 bits" in call("plan", project.config)
    assert report("status", project.config)["state"] == "not started"
    assert not project.output.exists()


def test_status_shows_what_is_done_and_what_is_left(finished):
    assert report("status", finished.output)["state"] == "finished"
    (finished.output / "layers/002/gumbel/result.json").unlink()
    status = report("status", finished.output)
    states = {row["name"]: row["state"] for row in status["jobs"]}
    assert (states["layers/002/gptq"], states["layers/002/gumbel"]) == ("done", "waiting")
    assert (status["state"], status["jobs_left"]) == ("stopped", 7)
    loss = finished.read("layers/001/gumbel/result.json")["figures"]["gptq_loss"]
    assert re.search(rf"^001 .* {loss:.4g}", call("status", finished.output), re.MULTILINE)


def test_inspect_explains_each_stage_of_a_layer(baseline):
    run = gsqflow.open_run(baseline.output)
    hessian, gptq, gumbel, pack = (
        r["details"] for r in report("inspect", baseline.output, "--layer", 1)
    )
    matrix = run.tensors(1, "hessian")["mlp.down_proj.hessian"].double().numpy()
    assert hessian["inputs"]["mlp.down_proj"]["condition"] == pytest.approx(np.linalg.cond(matrix))
    codes = run.tensors(1, "gptq")["mlp.up_proj.codes"]
    expected = {str(code): int((codes == code).sum()) for code in range(-2, 2)}
    assert gptq["linears"]["mlp.up_proj"]["histogram"] == expected
    flipped = (run.block(1).linears["mlp.up_proj"].codes != codes).float().mean()
    assert gumbel["linears"]["mlp.up_proj"]["flipped_share"] == pytest.approx(float(flipped))
    assert (
        pack["linears"]["mlp.up_proj"]["histogram"] == gumbel["linears"]["mlp.up_proj"]["histogram"]
    )
    logged = re.findall(
        r"of 12: loss (.*)", (baseline.output / "logs/layers/001/gumbel.log").read_text()
    )
    assert gumbel["loss_curve"] == pytest.approx(list(map(float, logged)), rel=1e-5)
    assert "training loss" in call("inspect", baseline.output, "--layer", 1)


@pytest.mark.parametrize("stage", ["preflight", "tokenize", "export", "evaluate"])
def test_inspect_explains_the_other_stages(stage, baseline):
    assert report("inspect", baseline.output, "--stage", stage)[0]["record"]["stage"] == stage
    assert "figures" in call("inspect", baseline.output, "--stage", stage)


def test_inspect_explains_kept_activations(finished):
    arguments = "inspect", finished.output, "--layer", 1, "--stage", "activations"
    with pytest.raises(GsqflowError, match="keep_activations"):
        call(*arguments)
    finished.configure(keep_activations="all")
    finished.run()
    stream = report(*arguments)[0]["details"]["streams"]["quantized"]
    assert stream["max"] == gsqflow.open_run(finished.output).activations(1).max()
    assert "loudest_channels" in call(*arguments)

    chunk = next(finished.output.glob("activations/001-*/quantized.zarr/c.3.0.0"))
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:9])
    assert finished.run() == {"layers/000/propagate"}
    assert "c.3.0.0 was altered" in finished.printed
    assert chunk.read_bytes() == whole


def test_outliers_are_found():
    hidden = torch.randn(4, 25, 16)
    hidden[2, 0, 7] = -500
    figures = describe_activations(hidden.split(3))
    assert (figures["min"], figures["loudest_channels"][0]) == (-500, 7)
    assert figures["outlier_token_share"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --layer"),
        (["--layer", 3], "layers 0 to 2"),
        (["--stage", "gptq"], "needs --layer"),
    ],
)
def test_a_wrong_selection_is_explained(arguments, message, baseline):
    with pytest.raises(GsqflowError, match=message):
        call("inspect", baseline.output, *arguments)


def test_the_frames_match_the_files(baseline):
    run = gsqflow.open_run(baseline.output)
    assert run.layers().to_csv(index=False) == (baseline.output / "layers.csv").read_text()
    assert run.jobs().groupby("stage").size()["gumbel"] == 3
    assert list(run.losses(0)["step"]) == list(range(1, 13))


def test_jobs_that_run_together_get_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "3,5")
    monkeypatch.setenv(gpus.SHARED_GPUS, " ".join(machine.visible_gpus()))
    claimed = []
    with ExitStack() as first:
        first.enter_context(gpus.claim_gpus(Layout(tmp_path), 1))
        claimed.append(os.environ[gpus.VISIBLE])
        with gpus.claim_gpus(Layout(tmp_path), 1):
            claimed.append(os.environ[gpus.VISIBLE])
            first.close()
            with gpus.claim_gpus(Layout(tmp_path), 1):
                claimed.append(os.environ[gpus.VISIBLE])
    assert claimed == ["3", "5", "3"]
