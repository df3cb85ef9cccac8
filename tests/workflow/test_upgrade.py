"""A project as the release with format 1 left it: two layers, and the second one's inputs kept."""

import shutil
import tarfile
from pathlib import Path

import pytest
from support.direct import Direct
from support.oracles import stock_scores
from support.tiny import read_weights
from torch.testing import assert_close

import gsqflow
from gsqflow.commands import plan, status
from gsqflow.store.output import look_at


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "support/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    project = Direct(tmp_path)
    project.output = tmp_path / "output"
    assert project.read("manifest.json")["format"] == 1
    return project


def test_its_results_open_whole(released):
    work = look_at(released.output, thorough=True)
    assert status.gather(work)["state"] == "finished" and not work.damage
    assert plan.gather(work)["bits_per_weight"] == released.read("metrics.json")["bits_per_weight"]
    run = gsqflow.open_run(released.output)
    expected = stock_scores(
        released.output / "model", released.folder / "model", run.tokens("evaluation").long()
    )
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=1e-3)
    assert run.activations(1).shape == (6, 16, 32) and len(run.losses(0)) == 2
    weight = gsqflow.load(released.output, "float32").model.layers[1].mlp.up_proj.weight
    assert_close(weight, run.block(1).linears["mlp.up_proj"].dequantize())


def test_a_run_goes_on_from_them_and_retrains_nothing(released):
    assert not released.survey().pending
    before = read_weights(released.output / "model")
    for name in ("export", "evaluate", "activations", "tokens/evaluation"):
        shutil.rmtree(released.output / name)
    released.finish()
    assert {name for name in released.computed if "layers" in name} == {"layers/000/propagate"}
    assert_close(read_weights(released.output / "model"), before, rtol=0, atol=0)
    assert released.read("manifest.json")["format"] == 2
