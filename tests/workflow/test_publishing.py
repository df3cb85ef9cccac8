"""The last finished model stays until its successor is finished and checked."""

import json
import os
import re
import shutil
from itertools import count

import pytest
from support.direct import Direct
from support.llama_cpp import make_wide_model
from support.project import contents
from support.stored import Stored

from gsqflow.commands import clean
from gsqflow.report.release import write_release
from gsqflow.report.writing import write_report
from gsqflow.store.history import begin_attempt
from gsqflow.store.output import look_at
from gsqflow.store.overview import overview
from gsqflow.store.publishing import Publisher

QUICK = {"gumbel": {"steps": 0}, "init": "rtn", "export": ["hf", "gguf"], "include": "v_proj"}
MODEL_FILES = ("model", "model.gguf", "layers.csv", "metrics.json")


def published(project, names=(*MODEL_FILES, "README.md", "release")):
    files = contents(project.output).items()
    return {name: data for name, data in files if name.split("/")[0] in names}


def conclude(project):
    """Do what a run does after its last job."""
    write_report(project.survey())
    return write_release(project.output, {"": project.survey()})


def change(project, bits=4):
    project.configure(quant={"bits": bits}, **QUICK)


@pytest.fixture
def project(tmp_path, monkeypatch):
    make_wide_model(tmp_path / "project/model", layers=1, intermediate_size=64)
    project = Direct.around(tmp_path / "project", **QUICK)
    monkeypatch.chdir(project.folder)
    project.finish()
    conclude(project)
    return project


def test_a_failed_change_and_a_clean_leave_the_model_and_say_whose_it_is(finished):
    before = published(finished)
    finished.configure(data={"sequences": 100_000})  # more than the text holds
    assert "The last finished model stays" in finished.gsqflow("run", ok=False)
    assert "is of an earlier config (data.sequences: 16)" in finished.gsqflow("status")
    finished.gsqflow("clean", "--yes")
    assert published(finished) == before and "release/model.safetensors" in before


@pytest.mark.parametrize("target", ["allocation", "layers/000/pack/packed.safetensors"])
def test_a_trial_leaves_the_model_and_undoing_it_is_free(finished, target):
    before = published(finished)
    finished.configure(target_bits=3)
    finished.run(target if target == "allocation" else f"{finished.output.name}/{target}")
    assert published(finished) == before and (finished.output / "allocation.yaml").exists()
    finished.configure()
    assert finished.run() == set() and published(finished) == before
    assert not (finished.output / "allocation.yaml").exists()
    assert "is of this config" in finished.gsqflow("status")


def test_the_model_as_a_target_is_that_of_the_config_and_has_been_scored(finished):
    before = finished.export()
    finished.configure(max_layers=1)
    assert finished.run(f"{finished.output.name}/layers.csv") == {"export", "evaluate"}
    assert finished.export() != before


def test_a_run_that_replaces_the_model_says_where_that_is_now(finished):
    weights = (finished.output / "model/model.safetensors").read_bytes()
    finished.configure(max_layers=1)
    folder = re.search(r"The earlier model is now in (.+)\. A run", finished.gsqflow("run"))[1]
    assert (finished.folder / folder / "model/model.safetensors").read_bytes() == weights


def test_an_export_appears_only_with_its_scores(project):
    before = published(project)
    change(project)
    project.finish("export")
    conclude(project)
    assert published(project) == before
    assert not overview(project.survey())["published"]["is_current"]
    project.finish()
    conclude(project)
    after = published(project)
    assert after["model.gguf"] == (project.output / "export/model.gguf").read_bytes()
    assert after["model.gguf"] in (data for name, data in after.items() if "release/" in name)
    assert before["model.gguf"] not in after.values()
    assert not (project.output / "leftovers").exists()


def test_the_model_of_an_output_from_the_last_release_stays_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Stored(4, "default").unpack(tmp_path)
    before = published(project)
    project.config.write_text(project.config.read_text() + "seed: 1\n")
    project.finish("export")
    conclude(project)
    assert published(project) == before and "model/model.safetensors" in before
    assert overview(project.survey())["published"]["differences"]["seed"] == 0


def exports_in(project):
    return {path.read_bytes() for path in project.output.rglob("model.gguf")}


def cleaned(project, with_models):
    work = look_at(project.output)
    entries, spared = clean.gather(work, with_models)
    clean.delete(work, entries)
    return spared


def test_only_yes_deletes_an_export_that_is_set_aside(project):
    change(project)
    project.finish()
    assert len(cleaned(project, with_models=False)) == 1 and len(exports_in(project)) == 2
    assert not cleaned(project, with_models=True) and len(exports_in(project)) == 1


@pytest.mark.parametrize("with_models", [False, True])
def test_only_yes_deletes_the_layers_of_the_published_model(project, with_models):
    change(project)
    project.finish("layers/000/pack")
    cleaned(project, with_models)
    project.configure(**QUICK)
    assert bool(project.survey().pending) == with_models


def test_verifying_checks_a_published_model_of_an_earlier_config(project):
    change(project)
    project.finish("layers/000/pack")
    project.gsqflow("status", "--verify")
    with (project.output / "model.gguf").open("r+b") as file:
        file.write(b"X")
    assert "model.gguf was altered" in project.gsqflow("status", "--verify", ok=False)


def test_a_model_whose_ledger_is_lost_is_not_taken_for_the_next_export(project):
    before = published(project)["model.gguf"]
    change(project)
    project.finish("layers/000/pack")
    shutil.rmtree(project.output / ".work")
    project.finish()
    assert published(project)["model.gguf"] == (project.output / "export/model.gguf").read_bytes()
    assert before in exports_in(project) and before != published(project)["model.gguf"]


def test_only_yes_deletes_a_trained_model_and_the_published_one_stays(tmp_path):
    project = Stored(4, "trained").unpack(tmp_path)
    first = published(project, ["trained"])
    project.config.write_text(project.config.read_text() + "seed: 1\n")
    project.finish("train/data")
    cleaned(project, with_models=True)
    assert published(project, ["trained"]) == first != {}

    def is_kept():
        return first["trained/model.safetensors"] in contents(project.output).values()

    project.finish()
    cleaned(project, with_models=False)
    assert published(project, ["trained"]) != first and is_kept()
    cleaned(project, with_models=True)
    assert not is_kept()


def test_a_second_rerun_keeps_each_different_export(project):
    work = project.survey()
    job, results = work.plan.jobs["export"], work.results
    record, folder = work.finished[job], work.layout.folder(job)
    for number in range(3):
        shutil.copytree(folder, scratch := work.layout.scratch(job))
        (scratch / "model.gguf").write_bytes(bytes([number]))
        file = record.files["model.gguf"].model_copy(update={"sha256": str(number)})
        record.model_copy(update={"files": record.files | {"model.gguf": file}}).save(scratch)
        results.install(job, scratch)
    assert len(exports_in(project)) == 4 and len(cleaned(project, with_models=False)) == 2


def test_a_second_rerun_keeps_each_different_layer(project):
    work = project.survey()
    job = work.plan.jobs["layers/000/pack"]
    record, folder = work.finished[job], work.layout.folder(job)
    for digest in ("a", "b", "b", "b"):
        shutil.copytree(folder, scratch := work.layout.scratch(job))
        files = {n: file.model_copy(update={"sha256": digest}) for n, file in record.files.items()}
        record.model_copy(update={"files": files}).save(scratch)
        work.results.install(job, scratch)
    assert len(list(work.layout.superseded.glob("layers-000-pack-*"))) == 3


def killed_at(step, action):
    """Run `action` in a process that dies at its so-manieth change to a folder. Tell if it did."""
    if process := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        assert code in (0, 9)
        return code == 9
    steps = count()

    def dying(change):
        return lambda *given, **named: (
            os._exit(9) if next(steps) == step else change(*given, **named)
        )

    try:
        for name in ("rename", "replace", "link", "rmdir", "unlink"):
            setattr(os, name, dying(getattr(os, name)))
        action()
        os._exit(0)
    finally:
        os._exit(1)


def test_a_kill_at_any_step_of_publishing_leaves_a_model_and_the_next_run_completes_it(
    project, tmp_path, monkeypatch
):
    (project.output / "model/notes.txt").write_text("mine")
    before = published(project, MODEL_FILES)
    change(project)
    with monkeypatch.context() as patch:
        patch.setattr(Publisher, "publish", lambda *_: None)
        project.finish()
    shutil.copytree(project.output, saved := tmp_path / "saved")
    project.survey().tidy()
    after, work = published(project, MODEL_FILES), project.survey()
    assert after["model.gguf"] != before["model.gguf"]

    for step in count():
        shutil.rmtree(project.output)
        shutil.copytree(saved, project.output)
        if not killed_at(step, work.tidy):
            break
        assert (project.output / "model.gguf").read_bytes() in (
            before["model.gguf"],
            after["model.gguf"],
        )
        # A folder takes two renames, between which there is none. It is never a mixture.
        wholes = [{n: d for n, d in files.items() if "model/" in n} for files in (before, after)]
        assert published(project, ["model"]) in (*wholes, {})
        assert not look_at(project.output, thorough=True).damage
        project.survey().tidy()
        assert published(project, MODEL_FILES) == after and project.survey().is_tidy()
        assert list(contents(project.output / "leftovers").values()) == [b"mine"]
    assert step > 20


def test_a_kill_at_any_step_of_releasing_leaves_a_model_and_the_next_run_completes_it(
    project, tmp_path, monkeypatch
):
    models = {(project.output / "model.gguf").read_bytes()}
    change(project)
    project.finish()
    models.add((project.output / "model.gguf").read_bytes())
    shutil.copytree(project.output, saved := tmp_path / "saved")
    works = {"": project.survey()}
    write_release(project.output, works)
    after = published(project, ["release"])

    for step in count():
        shutil.rmtree(project.output)
        shutil.copytree(saved, project.output)
        if not killed_at(step, lambda: write_release(project.output, works)):
            break
        assert models & set(published(project, ["release"]).values())
        assert not write_release(project.output, works)
        assert published(project, ["release"]) == after
        assert json.loads((project.output / ".work/release.json").read_text())["signature"]
    assert step > 20 and not (project.output / "leftovers").exists()


def test_a_kill_at_any_step_of_an_upgrade_with_an_edit_loses_no_layer_and_no_model(tmp_path):
    project = Stored(4, "default").unpack(tmp_path / "project")
    before, unedited = published(project, ["model"]), project.config.read_text()
    shutil.copytree(project.output, saved := tmp_path / "saved")
    project.config.write_text(unedited + "layers: {1: {quant: {bits: 4}}}\n")
    work = project.survey()
    project.config.write_text(unedited)

    def begin():
        os.chdir(project.folder)
        begin_attempt(work, 2)
        work.tidy()

    for step in count():
        shutil.rmtree(project.output)
        shutil.copytree(saved, project.output)
        was_killed = killed_at(step, begin)
        # Those two are redone because their versions were raised.
        assert {job.name for job in project.survey().pending} == {"export", "evaluate"}
        assert published(project, ["model"]) == before
        if not was_killed:
            break
    assert step > 20
