"""Without `keep_intermediates`, a layer's steps leave only their records once it is packed."""

import shutil

import pytest
from support.direct import Direct
from support.families import make_family
from support.project import OUTPUT, layer_jobs
from support.tiny import make_model

from gsqflow.commands import inspect
from gsqflow.errors import GsqflowError
from gsqflow.files import size_on_disk
from gsqflow.planning.graph.selection import Selection

STEPS = "hessian", "gptq", "gumbel"
DROPPING = {"keep_intermediates": False, "gumbel": {"steps": 2}}


def tensor_files(output):
    paths = output.glob("layers/*/*/*.safetensors")
    return {f"{path.parent.name.split('-')[0]}/{path.stem}" for path in paths}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model", layers=2)
    project = Direct.around(tmp_path, **DROPPING)
    project.finish()
    return project


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_bytes_are_the_same_and_only_packs_and_losses_stay(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_family(tmp_path / "model", family, num_hidden_layers=2)
    distill = {"steps": 2, "batch": 2, "teacher": "cached", "rate": 1e-4}
    project = Direct.around(tmp_path, distill=distill)
    losses = project.finish().losses(1)
    expected, kept = project.export(), size_on_disk(project.output / "layers")
    shutil.rmtree(project.output)

    project.configure(distill=distill, **DROPPING)
    run = project.finish()
    assert project.export() == expected and run.losses(1)["loss"].equals(losses["loss"])
    others = {n for n in tensor_files(project.output) if "pack/" not in n and "/losses" not in n}
    assert others == (set() if family == "llama" else {"gumbel/weights"})  # which `route` reads
    assert size_on_disk(project.output / "layers") < kept / 3
    assert not [path for path in project.output.glob("teacher/*.zarr/**/*") if path.is_file()]
    assert not project.survey().pending and not project.survey().damage


def test_inspect_and_python_say_what_is_gone(project):
    with pytest.raises(
        GsqflowError, match=r"were not kept.*gsqflow run CONFIG .*layers/001/hessian/"
    ):
        project.finish().tensors(1, "hessian")
    shown = inspect.gather(project.survey(), Selection(1, None, None, None))
    notes = {each["record"]["stage"]: " ".join(each["record"]["warnings"]) for each in shown}
    assert tuple(stage for stage, text in notes.items() if "not kept" in text) == STEPS


def test_a_damaged_pack_is_made_again_from_the_first_step(project):
    expected, files = project.export(), tensor_files(project.output)
    next(project.output.glob("layers/001/pack/*.safetensors")).write_bytes(b"")
    project.finish()
    assert project.computed == layer_jobs([1])
    assert project.export() == expected and tensor_files(project.output) == files


def test_other_training_rebuilds_its_start_and_leaves_earlier_layers_alone(project):
    changed = {"layers": {1: {"gumbel": {"steps": 3}}}}
    project.configure(**DROPPING, **changed)
    project.finish()
    assert project.computed == layer_jobs([1]) | {"export", "evaluate"}
    after_dropping = project.export()
    shutil.rmtree(project.output)
    project.configure(gumbel={"steps": 2}, **changed)
    project.finish()
    assert project.export() == after_dropping


def test_a_rerun_rebuilds_its_start_and_drops_it_again(project):
    expected, files = project.export(), tensor_files(project.output)
    computed = project.run("--layer", "1", "--stage", "gumbel", command="rerun")
    assert computed == layer_jobs([1], STEPS)
    assert project.export() == expected and tensor_files(project.output) == files


def test_a_target_brings_files_back_until_clean_and_retrains_nothing_on_any_device(project):
    expected, files = project.export(), tensor_files(project.output)
    first = project.read("layers/000/gptq/result.json")["files"]
    project.configure(**DROPPING, cpu_precision="bfloat16")
    computed = project.run(f"{OUTPUT}/layers/000/gptq/weights.safetensors")
    assert computed - {"capture"} == layer_jobs([0], STEPS[:2])
    assert project.read("layers/000/gptq/result.json")["files"] != first
    assert not project.survey().pending and project.finish().tensors(0, "gptq")
    project.gsqflow("clean")
    assert tensor_files(project.output) == files
    assert not project.survey().pending and project.export() == expected


def test_a_change_on_another_device_is_undone_without_training(project):
    expected = project.export()
    project.configure(**DROPPING | {"gumbel": {"steps": 3}}, cpu_precision="bfloat16")
    project.finish()
    project.configure(**DROPPING, cpu_precision="bfloat16")
    project.finish()
    assert not project.computed and project.export() == expected


def test_a_target_that_the_same_run_would_drop_is_refused(tmp_path):
    project = Direct.create(tmp_path, **DROPPING)
    targets = (
        f"{OUTPUT}/{name}" for name in ("layers/000/gptq/weights.safetensors", "metrics.json")
    )
    assert "isn't kept" in project.gsqflow("run", *targets, ok=False)


def test_a_later_variant_shares_the_packed_layers_of_an_earlier_one(project):
    variants = {"first": {}}
    project.configure(**DROPPING, output="sweep", variants=variants)
    project.gsqflow("run")
    variants["second"] = {"layers": {1: {"gumbel": {"steps": 3}}}}
    project.configure(**DROPPING, output="sweep", variants=variants)
    project.gsqflow("run")
    project.output = project.folder / "sweep/variants/second"
    computed = {name for name, status in project.statuses().items() if not status["shared"]}
    assert computed >= layer_jobs([1]) and computed.isdisjoint(layer_jobs([0]))
