"""A run deletes and overwrites only what it wrote, and notices when that was changed."""

import json
import os
import shutil

import pytest
from support.direct import Direct
from support.matrix import Named, unpack
from support.project import CHECKOUT, Project, contents
from support.tiny import make_jsonl, make_model

from gsqflow.commands import clean
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError
from gsqflow.store import comparison
from gsqflow.store.output import look_at, survey_all

UNTRAINED = {"gumbel": {"steps": 0}, "init": "rtn"}


def plant(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"mine: {name}")


@pytest.mark.parametrize("name", ["logs/export.json", "logs/export.log", "report.html"])
def test_a_users_file_in_the_place_of_ours_stops_the_run_and_stays(name, finished):
    shutil.rmtree(finished.output / "export")
    plant(finished.output, name)
    before = contents(finished.output)
    assert f"{name} isn't as gsqflow wrote it" in finished.gsqflow("run", ok=False)
    assert contents(finished.output) == before


def test_a_sweeps_table_is_replaced_only_as_it_was_written(tmp_path):
    project = Project.create(tmp_path, layers=1, variants={"a": {}})
    plant(project.output, "sweep.csv")
    assert "sweep.csv isn't as gsqflow wrote it" in project.gsqflow("run", ok=False)
    (table := project.output / "sweep.csv").unlink()
    plant(project.output, "variants/.sweep")
    for steps in (1, 2):
        comparison.write_comparison(project.output, [{"variant": "a", "steps": steps}])
    table.write_text(edited := table.read_text() + "my,row\n")
    with pytest.raises(GsqflowError, match="isn't as gsqflow wrote it"):
        comparison.write_comparison(project.output, [{"variant": "a", "steps": 3}])
    assert table.read_text() == edited


def test_a_users_files_among_ours_outlast_runs_and_cleaning(tmp_path):
    make_model(tmp_path / "source", layers=1)
    project = Direct.around(tmp_path, model="source", output=".", **UNTRAINED)
    project.output = tmp_path
    project.finish("layers/000/pack")
    staying = ["activations/mine.npy", "superseded/mine/a.txt", ".work/scratch/a", "layers/a/b/c"]
    moving = ["layers/000/pack/notes.txt", "export/notes.txt"]
    plant(tmp_path, *staying, *moving)
    for bits in (2, 4):
        project.configure(model="source", output=".", quant={"bits": bits}, **UNTRAINED)
        project.finish()
    work = look_at(tmp_path)
    clean.delete(work, clean.gather(work, with_models=True)[0])
    assert all((tmp_path / name).read_text() == f"mine: {name}" for name in staying)
    assert sorted(contents(tmp_path / "leftovers").values()) == sorted(
        f"mine: {n}".encode() for n in moving
    )
    assert [path.name for path in (tmp_path / "superseded").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"source": "out/tokens/a.jsonl"}}, "data.source: .* lies in the output folder"),
        ({"eval": {"answers": "out/tokens/a.jsonl"}}, "eval.answers: .* lies in the output"),
        ({"init": {"gguf": "out/model.gguf"}}, "init.gguf: .* lies in the output"),
        ({"allocation": "out/allocation.yaml"}, "allocation: .* Copy it elsewhere"),
        ({"output": "."}, "model: model lies in the output"),
        ({"data": {"source": "link.jsonl"}}, "lies in the output"),
        ({"data": {"source": "texts"}, "output": "texts/a/out"}, "would take in the files"),
        ({"data": {"source": "."}}, "would take in the files"),
        ({"eval": {"source": "**/*.json"}}, "eval.source: .* would take in the files"),
        ({"data": {"source": "out/*.csv"}, "variants": {"a": {}}}, "would take in the files"),
        ({"data": {"source": "**/*.jsonl"}, "output": "new"}, None),
        ({"data": {"source": "texts"}, "output": "texts/.out"}, None),
        ({"data": {"source": "texts/a.jsonl"}, "output": "texts"}, None),
    ],
)
def test_inputs_and_the_output_are_kept_apart(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project.create(tmp_path, 1, **{"output": "out"} | changes)
    plant(tmp_path, "out/model.gguf", "out/allocation.yaml", "out/tokens/a.jsonl", "texts/a.jsonl")
    for name in ("out/tokens/a.jsonl", "texts/a.jsonl"):
        make_jsonl(tmp_path / name)
    (tmp_path / "link.jsonl").symlink_to("out/tokens/a.jsonl")
    if message is None:
        assert survey_all(load_sweep([project.config]))[""].pending
    else:
        with pytest.raises(GsqflowError, match=message):
            survey_all(load_sweep([project.config]))


def test_a_truncated_manifest_is_named_and_retrains_nothing(finished):
    os.truncate(finished.output / "manifest.json", 200)
    assert "manifest.json is damaged" in finished.gsqflow("status", "--verify", ok=False)
    before = contents(finished.output / "layers")
    assert "manifest.json is damaged" in finished.gsqflow("run")
    assert contents(finished.output / "layers") == before and len(finished.attempts()) == 2


def test_a_truncated_manifest_that_has_no_copy_stops_the_run_and_nothing_moves(tmp_path):
    unpack(CHECKOUT / "tests/support/format-2.tar.gz", tmp_path)
    os.truncate(tmp_path / "output/manifest.json", 200)
    before = contents(tmp_path / "output")
    assert "the gsqflow that made them" in Project(tmp_path).gsqflow("run", ok=False)
    assert contents(tmp_path / "output") == before


def edit_record(folder, field, **values):
    record = json.loads((folder / "result.json").read_text())
    (folder / "result.json").write_text(json.dumps(record | {field: record[field] | values}))


def test_an_edited_record_is_damage_and_never_reaches_the_model(finished, baseline):
    edit_record(finished.output / "layers/001/pack", "usage")  # only its layout changes
    edit_record(finished.output / "layers/000/pack", "figures", packed_bytes=1)
    printed = finished.gsqflow("status", "--verify", ok=False)
    assert "000/pack/result.json was altered" in printed and "001/pack" not in printed
    assert finished.run() == {"layers/000/pack"}
    assert finished.read("layers/000/pack/result.json")["figures"]["packed_bytes"] > 1
    assert finished.export() == baseline.export()


def test_a_record_without_a_checksum_is_checked_as_far_as_it_bears_on_the_model(tmp_path):
    project = Named(unpack(CHECKOUT / "tests/support/format-3.tar.gz", tmp_path), "distill-scales")
    project.finish()
    exported = project.export()
    record = project.read("distill/result.json") | {"checksum": None}
    assert record["figures"]["kept"] == "distilled"
    record["figures"]["kept"] = "packed"
    (project.output / "distill/result.json").write_text(json.dumps(record))
    shutil.rmtree(project.output / "export")
    project.finish()
    assert project.computed == {"export"} and project.export() == exported
