"""release/: its names, its card, and what becomes of a user's files in it."""

import json
import shutil
from contextlib import chdir

import gguf
import numpy as np
import pytest
from huggingface_hub import ModelCard
from support import llama_cpp
from support.families import stock_load
from support.gguf_files import around
from support.project import NO_QUANT, Project, contents

import gsqflow
from gsqflow.errors import GsqflowError
from gsqflow.gguf.header import read_header
from gsqflow.report import weights
from gsqflow.report.card import card_of
from gsqflow.report.release import write_release
from gsqflow.store.layout import Layout
from gsqflow.store.release import ReleaseFile, put_release

QUICK = {"gumbel": {"steps": 0}, "init": "rtn"}


def released(project):
    with chdir(project.folder):
        notices = write_release(project.output, {"": project.survey()})
    return project.output / "release", notices


def write_projector(path, architecture="clip"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tensor("v.blk.0.attn_q.weight", np.ones((32, 32), np.float16))
    writer.add_tensor("v.blk.0.ln1.weight", np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_run_ends_with_an_hf_folder_that_loads_and_names_nothing_private(baseline):
    folder = baseline.output / "release"
    assert f"to upload is in {baseline.output.name}/release" in baseline.printed
    assert {n: d for n, d in contents(folder).items() if n != "README.md"} == baseline.export()
    stock_load(folder)
    assert f"{baseline.read('metrics.json')['kl']:.4f}" in ModelCard.load(folder / "README.md").text
    for card in (folder / "README.md", baseline.output / "model/README.md"):
        for private in ("calibration.jsonl", "evaluation.txt", str(baseline.folder)):
            assert private not in card.read_text()


@pytest.mark.long
def test_a_run_without_jobs_brings_back_a_release_that_is_gone(finished):
    before = contents(finished.output / "release")
    shutil.rmtree(finished.output / "release")
    assert not finished.run() and contents(finished.output / "release") == before


def test_a_gguf_release_has_the_usual_files(tmp_path):
    llama_cpp.make_wide_model(model := tmp_path / "My Model", layers=1)
    (model / "README.md").write_text("---\nlicense: mit\nlanguage: [en]\n---\n")
    (model / "LICENSE").write_text("The terms.")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": true}')
    values = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(values | {"name_or_path": "/secret"}))
    write_projector(tmp_path / "secret.gguf")
    changes = {"quant": {"bits": 4}, "export": ["hf", "gguf"], "model": str(model)}
    project = around(tmp_path, gguf={"projector": "secret.gguf"}, **QUICK | changes)
    run, (folder, notices) = project.finish(), released(project)

    files, name = contents(folder), "My-Model-Q4_0.gguf"
    own = {name, "mmproj-My-Model-F16.gguf", "Modelfile", "template", "params", "README.md"}
    own.add("tensor-types/My-Model-Q4_0.txt")
    assert files.keys() == own | project.export().keys() and not notices
    assert files[name] == (project.output / "model.gguf").read_bytes()
    assert files["mmproj-My-Model-F16.gguf"] == (tmp_path / "secret.gguf").read_bytes()
    assert files["LICENSE"] == b"The terms."
    for line in (f"FROM ./{name}", "FROM ./mmproj-My-Model-F16.gguf", "PARAMETER temperature 0.6"):
        assert line in files["Modelfile"].decode().splitlines()
    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.language) == ("mit", ["en"]) and "gguf" in card.data.tags
    (row,) = (line for line in card.text.splitlines() if line.startswith(f"| {name} "))
    assert f"{run.metrics['exports']['gguf']['kl']:.4f}" in row
    assert "| GGUF types |" in card.text and f"--model {name} --mmproj mmproj-" in card.text
    alone = card_of(project.survey(), "gguf")
    assert row.replace(name, "model.gguf") in alone and "--model model.gguf\n" in alone
    for private in ("secret", "calibration.jsonl", "evaluation.txt", str(tmp_path)):
        assert not [name for name, data in files.items() if private.encode() in data]

    write_projector(tmp_path / "secret.gguf", "llama")
    with pytest.raises(GsqflowError, match="is no projector"):
        project.survey()


def test_a_file_is_named_after_the_mix_that_the_config_names(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=1)
    quant = NO_QUANT["quant"] | {"format": "q3_k_m"}
    project = around(tmp_path, **QUICK, quant=quant, formats={"ffn_": "q5_0"})
    project.finish("export")
    assert weights.type_label(read_header(project.output / "model.gguf")) != "Q3_K_M"
    with chdir(project.folder):
        assert weights.export_label(project.survey()) == "Q3_K_M"


def test_a_users_files_outlast_every_change(tmp_path):
    layout, source = Layout(tmp_path), tmp_path / "weights"
    source.write_bytes(b"weights")
    linked = ReleaseFile(source, ReleaseFile.of(b"weights").sha256)
    first = {"a.gguf": linked, "b/c": ReleaseFile.of("c"), "README.md": ReleaseFile.of("1")}
    put_release(layout, first, "")
    (layout.release / "README.md").write_text("edited")
    for name in ("mine.png", "d.gguf", "e"):
        (layout.release / name).write_text(name)
    assert "d.gguf, e, mine.png" in put_release(layout, first, "")[0]
    assert (layout.release / "README.md").read_text() == "edited"

    second = {"d.gguf": linked, "e/f": ReleaseFile.of("f"), "README.md": ReleaseFile.of("2")}
    assert len(put_release(layout, second, "")) == 4
    expected = {"d.gguf": b"weights", "e/f": b"f", "README.md": b"2", "mine.png": b"mine.png"}
    assert contents(layout.release) == expected and not (layout.release / "b").exists()
    assert sorted(contents(layout.leftovers).values()) == [b"d.gguf", b"e", b"edited"]


@pytest.mark.long
def test_a_files_label_is_the_name_that_llama_quantize_made_it_by(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=8, num_attention_heads=8)
    project = around(tmp_path, quant=NO_QUANT["quant"] | {"format": "bf16"})
    project.finish("export")
    assert weights.type_label(read_header(project.output / "model.gguf")) == "BF16"
    for mix in ("Q3_K_S", "Q3_K_M", "Q4_K_M", "IQ4_XS", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"):
        llama_cpp.call("llama-quantize", project.output / "model.gguf", tmp_path / "a", mix, 1)
        header = read_header(tmp_path / "a")
        assert weights.type_label(header) == weights.stated_label(header) == mix


@pytest.mark.long
def test_a_ladder_of_hf_folders_has_a_folder_for_each_size(tmp_path):
    project = Project.create(tmp_path, 1, variants={"a": {}, "b": {"quant": {"bits": 4}}}, **QUICK)
    project.gsqflow("run")
    folder = project.output / "release"
    assert sorted(path.name for path in folder.iterdir()) == ["README.md", "model-a", "model-b"]
    for variant in "ab":
        stock_load(folder / f"model-{variant}")
        kl = gsqflow.open_run(project.output, variant).metrics["kl"]
        assert f"{kl:.4f}" in (folder / "README.md").read_text()

    project.configure(variants={"b": {"quant": {"bits": 4}}}, **QUICK)
    project.gsqflow("run")
    assert (folder / "config.json").exists() and not (folder / "model-a").exists()
    assert "Nothing to be done" in project.gsqflow("run")


def test_a_large_file_is_released_in_parts_that_llama_cpp_reads_as_the_whole(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=1)
    stated = QUICK | {"quant": {"bits": 4}, "export": "gguf"}
    (project := around(tmp_path, **stated, gguf={"split_size": "300kB"})).finish()
    folder, _ = released(project)
    first, *_ = parts = sorted(folder.glob("*.gguf"))
    assert [part.name for part in parts] == [f"model-Q4_0-0000{n}-of-00002.gguf" for n in "12"]
    assert all(part.stat().st_size <= 300_000 for part in parts)
    assert f"--model {first.name}" in (folder / "README.md").read_text()
    (whole := tmp_path / "whole.gguf").hardlink_to(project.output / "model.gguf")
    chances = [llama_cpp.log_chances(each, tmp_path / "scored.txt")[1] for each in (first, whole)]
    assert chances[0].equal(chances[1])

    first.with_suffix(".logits").unlink()
    project = around(tmp_path, **stated)
    assert not project.survey().pending and not released(project)[1]
    assert [each.name for each in folder.glob("*.gguf")] == ["model-Q4_0.gguf"]
