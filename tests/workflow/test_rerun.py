"""Which jobs run after each kind of change."""

import json
import os
import shutil

import pytest
from support.project import FINISH, LAYER_STAGES, contents, layer_jobs, replay
from support.tiny import make_jsonl, make_model

from gsqflow.store.records import Record

# Only the scales move, with which so few steps still beat GPTQ.
SHARP = {"tau": [0.01, 0.01], "kappa": [1e5, 1e5], "logit_rate": 1e-7}
TRAINING = LAYER_STAGES[2:]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_rerun_of_a_stage(finished, baseline):
    jobs = finished.run("--layer", "1", "--stage", "gumbel", command="rerun")
    assert jobs == replay(1) | {"layers/001/gumbel"}
    assert finished.export() == baseline.export()
    assert "Nothing to be done" in finished.gsqflow("run")


def test_rerun_of_a_layer(finished, baseline):
    before = contents(finished.output)
    assert "Would recompute layers/002/hessian" in finished.gsqflow("rerun", "--layer", "2", "-n")
    assert "--stge" in finished.gsqflow("rerun", "--layer", "2", "--stge", "gptq", ok=False)
    elsewhere = "--layer", "2", "--config", "output=elsewhere"
    assert "has no result" in finished.gsqflow("rerun", *elsewhere, ok=False)
    assert contents(finished.output) == before
    assert finished.run("--layer", "2", command="rerun") == replay(2) | layer_jobs([2])
    assert finished.export() == baseline.export()


def test_deleted_folders_are_recomputed_and_nothing_else(finished, baseline):
    for name in ("layers/000/gptq", "layers/001/hessian", "export", "model"):
        shutil.rmtree(finished.output / name)
    assert finished.run() == replay(1) | {"layers/000/gptq", "layers/001/hessian", "export"}
    assert finished.export() == baseline.export()


def test_a_recomputed_layer_with_other_bytes_reaches_the_export(finished, baseline):
    """As when it is recomputed on other hardware. Here the stored result is made to differ."""
    other = baseline.copy(finished.folder.parent / "other")
    other.configure(layers={1: {"gumbel": SHARP, "keep_later": True}})
    other.run()
    record = other.read("layers/001/gumbel/result.json")
    record["key"] = finished.read("layers/001/gumbel/result.json")["key"]
    folder = finished.output / "layers/001/gumbel"
    for name in record["files"]:
        shutil.copy(other.output / "layers/001/gumbel" / name, folder)
    Record.model_validate(record).save(folder)
    assert finished.run() == {"layers/001/pack"} | FINISH
    assert finished.export() == other.export() != baseline.export()


def test_an_override_redoes_later_layers_and_undoing_it_is_free(finished, baseline):
    finished.configure(layers={1: {"gumbel": SHARP}})
    assert finished.run() == replay(2) | layer_jobs([1], TRAINING) | layer_jobs([2]) | FINISH
    changed = finished.export()
    assert changed != baseline.export()

    finished.configure()
    assert finished.run() == set()
    assert finished.export() == baseline.export()
    assert finished.read("metrics.json") == baseline.read("metrics.json")
    assert contents(finished.output / "layers") == contents(baseline.output / "layers")

    finished.configure(layers={1: {"gumbel": SHARP}})
    assert finished.run() == set()
    assert finished.export() == changed


def test_keep_later_redoes_one_layer(finished):
    finished.configure(layers={1: {"quant": {"bits": 4}, "keep_later": True}})
    assert finished.run() == replay(1) | layer_jobs([1]) | FINISH
    assert finished.read("metrics.json")["bits_per_weight"] == pytest.approx(8 / 3 + 0.5)


def test_a_stages_setting_keeps_what_is_upstream(finished):
    finished.configure(eval={"windows": 3})
    assert finished.run() == {"tokens/evaluation", "evaluate"}
    finished.configure(eval={"windows": 3}, gumbel={"steps": 2})
    assert finished.run() == replay(2) | layer_jobs([0], TRAINING) | layer_jobs([1, 2]) | FINISH


def test_changed_contents_invalidate_what_depends_on_them(finished):
    everything = (
        replay(2) | layer_jobs(range(3)) | FINISH | {"tokens/calibration", "tokens/evaluation"}
    )
    everything |= {"fisher"}
    make_jsonl(finished.folder / "calibration.jsonl", seed=1)
    assert finished.run() == everything

    weights = finished.folder / "model/model.safetensors"
    old = weights.stat()
    make_model(finished.folder / "model", initializer_range=0.09)
    os.utime(weights, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert finished.run() == everything | {"preflight"}


def test_touching_and_moving_invalidate_nothing(finished, baseline):
    for path in sorted(finished.folder.rglob("*"), reverse=True):
        os.utime(path)
    shutil.rmtree(finished.folder / ".snakemake")
    finished.output = finished.output.rename(finished.folder / "moved")
    finished.configure(output="moved")
    assert "Nothing to be done" in finished.gsqflow("run")
    shutil.rmtree(finished.output / "model")
    assert finished.run() == set()
    assert finished.export() == baseline.export()


def test_a_users_files_in_the_model_folder_survive_a_new_export(finished):
    (finished.output / "model/README.md").write_text("mine")
    (finished.output / "model/generation_config.json").write_text("edited")
    assert "generation_config.json differs" in finished.gsqflow("status", "--verify", ok=False)
    finished.configure(max_layers=2)
    assert finished.run() == FINISH | {"preflight"}
    assert "generation_config.json differs" in finished.printed
    assert sorted(contents(finished.output / "leftovers").values()) == [b"edited", b"mine"]
    assert not (finished.output / "layers/002").exists()


def test_a_truncated_result_is_named_and_recomputed(finished, baseline):
    os.truncate(finished.output / "layers/000/pack/packed.safetensors", 100)
    assert finished.run() == {"layers/000/pack"}
    assert "layers/000/pack/packed.safetensors has 100 bytes" in finished.printed
    assert (
        contents(finished.output / "layers/000/pack").keys()
        == contents(baseline.output / "layers/000/pack").keys()
    )


def test_altered_weights_are_recomputed_before_they_are_published(finished, baseline):
    flip_last_byte(finished.output / "export/model/model.safetensors")
    shutil.rmtree(finished.output / "model")
    assert finished.run() == {"export"}
    assert "export/model/model.safetensors was altered" in finished.printed
    assert finished.export() == baseline.export()


def test_an_altered_result_is_named_and_never_used(finished):
    flip_last_byte(finished.output / "layers/000/gumbel/weights.safetensors")
    message = "layers/000/gumbel/weights.safetensors was altered"
    assert message in finished.gsqflow("status", "--verify", ok=False)
    assert message in finished.gsqflow("rerun", "--layer", "0", "--stage", "pack", ok=False)
    assert not (finished.output / "layers/000/pack/result.json").exists()


def test_results_of_a_later_format_are_left_alone(finished):
    record = finished.output / "layers/000/gptq/result.json"
    record.write_text(json.dumps({"format": 99}))
    assert "Upgrade gsqflow" in finished.gsqflow("run", ok=False)
    assert record.exists()


def test_clean_spares_the_last_runs_results_unless_told(finished):
    finished.configure(seed=1)
    before = contents(finished.output)
    assert "Add --yes" in finished.gsqflow("clean", ok=False)
    assert contents(finished.output) == before
    finished.gsqflow("clean", "--yes")
    left = {
        path.relative_to(finished.output).parts[0]
        for path in finished.output.rglob("*.safetensors")
    }
    assert left == {"export", "model", "release"}  # the published model, which is one file


def test_clean_removes_only_what_the_config_no_longer_uses(finished):
    finished.configure(layers={2: {"gumbel": {"steps": 1}}}, keep_activations="all")
    finished.run()
    finished.configure(layers={2: {"gumbel": {"steps": 1}}}, keep_activations=2)
    before = contents(finished.output)
    listed = [
        entry["path"].split("/", 1)[1][:-17]
        for entry in json.loads(finished.gsqflow("clean", "--yes", "--dry-run", "--json"))
    ]
    assert contents(finished.output) == before
    superseded_path = ["evaluate", "export", "layers-002-gumbel", "layers-002-pack"]
    assert listed == ["activations/001", *(f"superseded/{name}" for name in superseded_path)]
    assert "which only --yes deletes" in finished.gsqflow("clean")
    finished.gsqflow("clean", "--yes")
    gone = ("activations/001", "superseded/")
    assert contents(finished.output) == {k: v for k, v in before.items() if not k.startswith(gone)}
    assert "Nothing to be done" in finished.gsqflow("run")
