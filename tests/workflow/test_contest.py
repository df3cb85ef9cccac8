"""A draft stays until a higher effort beats it on the same windows."""

import shutil

import pytest
import torch
from support.direct import Direct
from support.project import contents
from support.tiny import make_model
from transformers import AutoModelForCausalLM

import gsqflow
from gsqflow.commands.publish import publish_beaten
from gsqflow.errors import GsqflowError
from gsqflow.report.release import write_release
from gsqflow.report.writing import write_report
from gsqflow.store.overview import overview
from gsqflow.store.release import is_released

SMALL = {"gumbel": {"steps": 0}, "quant": {"bits": 4}, "include": "v_proj"}
DRAFT = SMALL | {"effort": "draft", "init": "rtn", "eval": {"windows": 2, "length": 32}}
WORSE = SMALL | {"effort": "quick", "init": "random", "data": {"held_out": 2}}


def published(project):
    files = contents(project.output).items()
    names = ("model", "metrics.json", "layers.csv", "release")
    return {name: data for name, data in files if name.split("/")[0] in names}


def finish(project, **changes):
    project.configure(**changes)
    run = project.finish()
    write_report(project.survey())
    write_release(project.output, {"": project.survey()})
    return run


def is_current(project):
    return overview(project.survey())["published"]["is_current"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    make_model(tmp_path / "model", layers=1)
    monkeypatch.chdir(tmp_path)
    return Direct.around(tmp_path)


def kl_by_transformers(folder, windows):
    models = AutoModelForCausalLM.from_pretrained("model").float(), gsqflow.load(folder, "float32")
    with torch.no_grad():
        original, quantized = (model(windows.long()).logits.log_softmax(-1) for model in models)
    return float((original.exp() * (original - quantized)).sum(-1).mean())


def test_a_worse_model_leaves_the_draft_published_until_it_is_asked_for(project):
    finish(project, **DRAFT)
    draft = published(project)
    run = finish(project, **WORSE)
    assert published(project) == draft and "preflight" not in project.computed
    work, contest = project.survey(), run.metrics["contest"]
    assert work.is_tidy() and is_released(work.layout, {"": work}, thorough=True)
    assert overview(work)["published"]["lost_contest"] == contest and not is_current(project)
    windows = run.tokens("evaluation")
    for name, folder in (("rival_kl", "model"), ("kl", "export/model")):
        expected = kl_by_transformers(project.output / folder, windows)
        assert contest[name] == pytest.approx(expected, rel=0.05)

    shutil.rmtree(project.output / "release")
    finish(project, **WORSE)
    assert published(project) == draft and not project.computed

    publish_beaten(project.output, None)
    taken = published(project)
    weights = (project.output / "export/model/model.safetensors").read_bytes()
    assert taken["model/model.safetensors"] == taken["release/model.safetensors"] == weights
    assert b"contest" not in taken["metrics.json"]
    finish(project, **WORSE)
    assert published(project) == taken
    with pytest.raises(GsqflowError, match="No model"):
        publish_beaten(project.output, None)
    finish(project, **DRAFT)
    assert published(project) == draft and not project.computed


def test_a_better_model_replaces_the_draft(project):
    finish(project, **DRAFT | {"init": "random"})
    contest = finish(project, **WORSE | {"init": "rtn"}).metrics["contest"]
    assert contest["kl"] < contest["rival_kl"] and is_current(project)


@pytest.mark.parametrize("change", [{"quant": {"bits": 2}}, {"effort": "draft"}])
def test_another_size_or_no_more_effort_is_no_contest(project, change):
    finish(project, **DRAFT)
    assert "contest" not in finish(project, **WORSE | change).metrics and is_current(project)


def test_windows_that_the_draft_was_calibrated_on_are_left_out(project):
    lines = (project.folder / "calibration.jsonl").read_text().splitlines(keepends=True)
    (project.folder / "seen.jsonl").write_text("".join(lines[:2]))
    finish(project, **DRAFT | {"data": {"source": "seen.jsonl", "sequences": 3, "held_out": 1}})
    mixed = {"source": ["seen.jsonl", "evaluation.txt"], "windows": 8, "length": 48}
    other = {"source": "self", "sequences": 2, "held_out": 1}
    metrics = finish(project, **WORSE | {"eval": mixed, "data": other}).metrics
    assert 4 <= metrics["contest"]["windows"] < metrics["windows"]
    assert metrics["contest"]["kl"] != metrics["kl"]


@pytest.mark.long
def test_a_sweep_releases_the_better_model_of_each_variant(project):
    def sweep(values, first, second):
        variants = {"a": {"init": first}, "b": {"init": second, "quant": {"bits": 8}}}
        project.configure(**values, variants=variants)
        return project.gsqflow("run")

    def weights(folder):
        return (project.output / folder / "model.safetensors").read_bytes()

    sweep(DRAFT, "rtn", "random")
    draft = weights("release/model-a")
    assert "a: On the same 4 windows" in sweep(WORSE, "random", "rtn")
    assert weights("release/model-a") == weights("variants/a/model") == draft
    assert weights("release/model-b") == weights("variants/b/export/model")
    assert "gsqflow publish" in project.gsqflow("status")
    publish_beaten(project.output / "variants/a", None)
    assert weights("release/model-a") == weights("variants/a/export/model") != draft
    assert "Nothing to be done" in project.gsqflow("run")
