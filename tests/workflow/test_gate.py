"""Only a whole, checked export gets into release/, and whatever else happens exits 1."""

import json
import os
import shutil
from contextlib import chdir

import pytest
from support.direct import Direct
from support.llama_cpp import hide, make_wide_model
from support.project import BIN, contents
from support.stored import Stored

from gsqflow.errors import GsqflowError
from gsqflow.jobs.running import RunningJob
from gsqflow.report.card import card_of
from gsqflow.report.release import write_release
from gsqflow.store.layout import Layout
from gsqflow.store.output import look_at
from gsqflow.store.release import ReleaseFile, is_released, put_release, release_damage

QUICK = {"gumbel": {"steps": 0}, "init": "rtn", "include": "v_proj"}
WEIGHTS = "model.safetensors"


def flip_last_byte(path):
    """Change a file in place, and leave its size and its times as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def release(project):
    with chdir(project.folder):
        return write_release(project.output, {"": project.survey()})


def wide_project(folder, **changes):
    make_wide_model(folder / "model", layers=1, intermediate_size=64)
    return Direct.around(folder, **QUICK | changes)


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"model_bytes": 5_000_001}, "5,000,001 bytes, and target_size is 5,000,000"),
        ({"stock_loader": {"model": {"problem": "it drops a head"}}}, "misreads model/: it drops"),
    ],
)
def test_a_faulty_export_is_not_scored_or_released(tmp_path, monkeypatch, fault, message):
    project = wide_project(tmp_path, target_size="5MB", export="hf", probe={"sequences": 2})
    run_stage = RunningJob.run_stage

    def faulty(running, *arguments):
        metrics, usage = run_stage(running, *arguments)
        return metrics | (fault if running.job.stage == "export" else {}), usage

    monkeypatch.setattr(RunningJob, "run_stage", faulty)
    with pytest.raises(GsqflowError, match=message):
        project.finish()
    release(project)
    assert not (project.output / "release").exists()
    assert [job.name for job in project.survey().pending] == ["evaluate"]


def test_a_file_that_llama_cpp_refuses_exits_1_and_replaces_nothing(tmp_path):
    project = wide_project(tmp_path, export="gguf")
    project.finish()
    release(project)
    before = contents(project.output / "release"), (project.output / "model.gguf").read_bytes()
    project.configure(export="gguf", quant={"bits": 4}, **QUICK)
    project.finish("export")

    (program := tmp_path / "bin/llama-perplexity").parent.mkdir()
    program.write_text("#!/bin/sh\necho 'error loading model' >&2\nexit 1\n")
    program.chmod(0o755)
    printed = project.gsqflow("run", ok=False, PATH=f"{program.parent}:{os.environ['PATH']}")
    assert "failed its check in llama.cpp" in printed and "to upload" not in printed
    assert contents(project.output / "release") == before[0]
    assert (project.output / "model.gguf").read_bytes() == before[1]

    project.finish()  # with a llama.cpp that is not at fault
    assert project.computed == {"evaluate"}
    assert (project.output / "model.gguf").read_bytes() != before[1]


def test_the_card_says_if_llama_cpp_has_not_checked_the_file(tmp_path, monkeypatch):
    hide(monkeypatch)
    (project := wide_project(tmp_path, export="gguf")).finish()
    release(project)
    assert "been checked in llama.cpp" in (project.output / "release/README.md").read_text()


def test_the_card_of_an_earlier_fine_tune_says_if_that_did_harm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work = look_at(Stored(4, "trained").unpack(tmp_path).output)
    metrics = work.finished[work.plan.jobs["train/stage-0"]].metrics
    for loss, is_said in (
        (metrics["initial_loss"] - 1, False),
        (metrics["initial_loss"] + 1, True),
    ):
        metrics["trained_loss"] = loss
        assert ("Training raised the held-out loss" in card_of(work, "hf")) == is_said


def test_an_export_that_was_altered_after_its_scores_is_not_released(tmp_path):
    project = wide_project(tmp_path, export="gguf", gguf={"split_size": "300kB"})
    project.finish()
    flip_last_byte(project.output / "export/model.gguf")
    with pytest.raises(GsqflowError, match=r"export/model\.gguf was altered"):
        release(project)
    assert not (project.output / "release").exists()


@pytest.mark.parametrize("name", [f"model/{WEIGHTS}", "release/config.json"])
def test_an_edit_in_place_reaches_no_other_file_and_is_noticed_and_undone(baseline, finished, name):
    def files():
        found = contents(finished.output).items()
        return {n: data for n, data in found if n.split("/")[0] in ("export", "model", "release")}

    assert (baseline.output / name).stat().st_nlink == 1
    before = files()
    flip_last_byte(finished.output / name)
    edited = (finished.output / name).read_bytes()
    assert f"{name} was altered" in finished.gsqflow("status", "--verify", ok=False)
    assert not finished.run() and name in finished.printed
    assert files() == before
    assert list(contents(finished.output / "leftovers").values()) == [edited]


def test_an_edit_of_the_released_weights_is_undone_by_exporting_again(finished):
    stored, released = (finished.output / n / WEIGHTS for n in ("export/model", "release"))
    released.unlink()
    released.hardlink_to(stored)  # as in the folder that this one is a copy of
    before = finished.export()
    released.write_bytes(edited := released.read_bytes()[::-1])
    assert "was altered" in finished.gsqflow("status", "--verify", ok=False)
    assert finished.export() == before
    assert finished.run() <= {"export", "evaluate"}
    assert released.read_bytes() == stored.read_bytes() == before[WEIGHTS]
    assert edited in contents(finished.output / "leftovers").values()


def test_the_hard_link_at_the_top_of_an_earlier_release_becomes_a_copy(tmp_path):
    project = wide_project(tmp_path, export="gguf")
    project.finish()
    release(project)
    stored = project.output / "export/model.gguf"
    for path in (project.output / "model.gguf", *project.output.glob("release/*.gguf")):
        path.unlink()
        path.hardlink_to(stored)
    assert stored.stat().st_nlink == 3 and not project.survey().is_tidy()
    project.finish()
    release(project)
    assert (project.output / "model.gguf").stat().st_nlink == 1
    assert stored.stat().st_nlink == 2 and not (project.output / "leftovers").exists()


def test_a_release_that_cannot_be_written_exits_1_and_calls_the_users_onerror(finished):
    shutil.rmtree(finished.output / "release")
    (finished.output / ".work/release.json").unlink()
    (finished.output / ".work/release.json").mkdir()  # which no file can replace
    (finished.folder / "Snakefile").write_text(
        "import gsqflow\n"
        'configfile: "config.yaml"\n'
        "module quantize:\n    snakefile: gsqflow.snakefile()\n    config: config\n"
        "use rule * from quantize\n"
        'onsuccess: print("Uploading")\n'
        'onerror: print("Calling for help")\n'
    )
    printed = finished.call(BIN / "snakemake", "all", "--cores", "1", ok=False)
    assert "The release can't be written" in printed and "to upload" not in printed
    assert "Calling for help" in printed and "Uploading" not in printed


def test_a_write_that_fails_leaves_the_release_as_it_was_and_frees_the_disk(tmp_path):
    def full_disk():
        yield b"the first half"
        raise OSError("No space left on device")

    layout = Layout(tmp_path)
    put_release(layout, {"a.gguf": ReleaseFile.of("old", is_of_model=True)}, "first")
    parts = {"a-1.gguf": ReleaseFile.of("new"), "a-2.gguf": ReleaseFile(full_disk, "")}
    with pytest.raises(OSError, match="No space"):
        put_release(layout, parts, "second")
    assert contents(tmp_path).keys() == {"release/a.gguf", ".work/release.json"}
    assert not release_damage(layout, thorough=True)


def test_what_a_killed_or_careless_hand_leaves_in_the_release_is_named_and_cleared(finished):
    project, layout = Direct(finished.folder), Layout(finished.output)
    before = contents(layout.release)
    with chdir(project.folder):
        assert is_released(layout, works := {"": project.survey()}, thorough=True)
        (layout.release / f".{WEIGHTS}.partial").write_text("half")
        (layout.release / "tokenizer.json").unlink()
        assert not is_released(layout, works, thorough=False)
    first, second = json.loads(project.gsqflow("status", "--json"))["release_damage"]
    assert "was killed" in first and "tokenizer.json is missing" in second
    release(project)
    assert contents(layout.release) == before


def test_an_edited_card_is_no_damage(finished):
    (finished.output / "release/README.md").write_text("mine")
    assert not release_damage(Layout(finished.output), thorough=True)
