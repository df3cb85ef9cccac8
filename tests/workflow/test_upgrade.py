"""Projects as releases left them, with two layers. That of format 1 kept the second's inputs."""

import shutil
import tarfile
from pathlib import Path

import pytest
from support.direct import Direct
from support.oracles import stock_scores
from support.tiny import read_weights
from torch.testing import assert_close

import gsqflow
from gsqflow.commands import plan
from gsqflow.store.output import look_at
from gsqflow.store.overview import overview


def unpacked(folder, version):
    with tarfile.open(Path(__file__).parents[1] / f"support/format-{version}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    project = Direct(folder)
    project.output = folder / "output"
    assert project.read("manifest.json")["format"] == version
    return project


@pytest.fixture
def released(tmp_path):
    return unpacked(tmp_path, 1)


def test_its_results_open_whole(released):
    work = look_at(released.output, thorough=True)
    assert overview(work)["state"] == "finished" and not work.damage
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
    assert released.read("manifest.json")["format"] == 4


def test_a_2_bit_output_of_format_2_keeps_its_defaults_until_it_names_a_recipe(tmp_path):
    project = unpacked(tmp_path, 2)
    assert not project.survey().pending
    run = gsqflow.open_run(project.output)
    assert len(run.losses(1)) == 2 and run.held_out_losses(1).empty
    before = read_weights(project.output / "model")
    for name in ("export", "evaluate"):
        shutil.rmtree(project.output / name)
    assert project.finish().metrics["least_bits_per_weight"] == 2.5
    assert project.computed == {"export", "evaluate"} and not project.survey().pending
    assert_close(read_weights(project.output / "model"), before, rtol=0, atol=0)

    project.config.write_text(project.config.read_text() + "recipe: default\n")
    assert project.survey().plan.jobs["layers/000/gptq"].settings["damping"] == 0.1
