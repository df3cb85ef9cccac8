"""Other tools' GGUF files, in `baseline` and in `gsqflow compare`."""

import json
import shutil
import subprocess
from dataclasses import replace

import gguf
import pytest
import torch
from support import llama_cpp
from support.gguf_files import around, file_kl
from support.project import BIN, NO_QUANT, Project

import gsqflow
from gsqflow.commands import compare
from gsqflow.errors import GsqflowError
from gsqflow.gguf.assembly import FileTensor, GgufFile, split_parts
from gsqflow.report import baseline
from gsqflow.report.release import write_release
from gsqflow.report.writing import write_report

NARROW = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
QUICK = {"gumbel": {"steps": 0}, "init": "rtn", "quant": NO_QUANT["quant"] | {"format": "q4_0"}}
ROUTES = pytest.mark.parametrize("route", [{}, {"gguf": {"base": "base.gguf"}}], ids=str)


def quantized(source, type_name):
    """Return the file with its matrices rounded by the gguf library."""
    kind, file = gguf.GGMLQuantizationType[type_name], GgufFile.open(source)
    tensors = dict(file.tensors)
    for tensor in gguf.GGUFReader(source).tensors:
        if len(tensor.shape) > 1:
            data = gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), kind).tobytes()
            shape = tensors[tensor.name].shape
            tensors[tensor.name] = FileTensor(kind.value, shape, len(data), [data].copy)
    return replace(file, tensors=tensors)


def with_values(file, name, change):
    """Return the file with one of its float32 tensors changed."""
    place = file.tensors[name]
    values = torch.frombuffer(bytearray(b"".join(place.read())), dtype=torch.float32)
    tensor = FileTensor(0, place.shape, place.size, [change(values).numpy().tobytes()].copy)
    return replace(file, tensors={**file.tensors, name: tensor})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder with a model, its unquantized file, and two files of another tool."""
    folder = tmp_path_factory.mktemp("compare")
    llama_cpp.make_wide_model(folder / "model", layers=1, **NARROW)
    (project := around(folder, quant=NO_QUANT["quant"] | {"format": "bf16"})).finish("export")
    shutil.copyfile(project.output / "export/model.gguf", folder / "base.gguf")
    shutil.rmtree(project.output)
    for name, type_name in (("secret.gguf", "Q5_1"), ("whole.gguf", "MXFP4")):
        quantized(folder / "base.gguf", type_name).write(folder / name)
    for name, data in split_parts(folder / "whole.gguf", "split", 30_000).items():
        (folder / name).write_bytes(b"".join(data()))
    return folder


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    llama_cpp.hide(monkeypatch)
    monkeypatch.chdir(copy := shutil.copytree(original, tmp_path / "copy"))
    return copy


def first_part(folder):
    return next(folder.glob("split-00001-*")).name


@ROUTES
def test_files_that_are_added_to_a_run_are_scored_as_the_library_reads_them(folder, route):
    around(folder, **QUICK, **route).finish()
    files = {"secret.gguf": "secret.gguf", first_part(folder): "whole.gguf"}
    project = around(folder, **QUICK, **route, baseline=list(files))
    windows = project.finish().tokens("evaluation")
    assert {name.partition("/")[0] for name in project.computed} == {"preflight", "baseline_files"}
    scored = baseline.named_files(work := project.survey())
    assert [file["name"] for file in scored] == list(files)
    for file in scored:
        expected = file_kl(folder / files[file["name"]], folder / "model", windows)
        assert file["kl"] == pytest.approx(expected, rel=1e-3) and file["kl_stderr"] > 0
        assert not file["unscored"]
    assert scored[1]["bytes"] == sum(path.stat().st_size for path in folder.glob("split-*"))

    write_release(project.output, {"": work})
    card = (project.output / "release/README.md").read_text()
    assert all(f"{file['kl']:.4f}" in card for file in scored)
    assert "secret" not in card and "llama-quantize had" not in card
    assert "secret.gguf" in write_report(work).read_text()

    quantized(folder / "base.gguf", "Q8_0").write(folder / "secret.gguf")
    project.finish()
    assert len(project.computed - {"preflight"}) == 1
    assert baseline.named_files(project.survey())[0]["kl"] < scored[0]["kl"] / 4


def test_a_ruined_file_and_a_tensor_without_a_place_are_reported(folder):
    file = GgufFile.open(folder / "whole.gguf")
    with_values(file, "blk.0.ffn_norm.weight", lambda gains: gains / 0).write(folder / "nan.gguf")
    with_values(file, "output_norm.weight", lambda gains: 2 * gains).write(folder / "norm.gguf")
    project = around(
        folder, **QUICK, gguf={"base": "base.gguf"}, baseline=["nan.gguf", "norm.gguf"]
    )
    project.finish()
    ruined, flattered = baseline.named_files(project.survey())
    assert "NaN" in ruined["problem"] and flattered["unscored"] == ["output_norm.weight"]
    (row,) = baseline.rows([], baseline.other_files(project.survey()))
    assert row[0] == "norm.gguf (1 tensors unscored)"


def test_what_a_header_shows_is_refused_in_planning(folder):
    (folder / "short.gguf").write_bytes((folder / "whole.gguf").read_bytes()[:-50])
    deeper = GgufFile.open(folder / "whole.gguf").with_values({"llama.block_count": 2})
    deeper.write(folder / "deeper.gguf")
    *_, last = sorted(path.name for path in folder.glob("split-*"))
    (folder / "parts").mkdir()
    messages = {
        "short.gguf": "is cut short",
        "deeper.gguf": "of another model: it has 2 layers",
        "evaluation.txt": "is not a GGUF file",
        "llama_quantize": "neither a file nor llama-quantize",
        last: "Name the first",
        shutil.copy(first_part(folder), "parts"): r"Can't read parts/split-00002",
    }
    for name, message in messages.items():
        with pytest.raises(GsqflowError, match=message):
            around(folder, **QUICK, baseline=name).survey()


@ROUTES
def test_other_weights_or_tokens_are_refused_before_any_layer(folder, route):
    file = GgufFile.open(folder / "whole.gguf")
    tokens, tensors = file.value(key := "tokenizer.ggml.tokens"), dict(file.tensors)
    tensors["blk.0.ffn_up.weight"] = tensors["blk.0.ffn_gate.weight"]
    fewer = {name: tensor for name, tensor in file.tensors.items() if "attn_k" not in name}
    wrong = {
        "mlp.up_proj.weight differs": replace(file, tensors=tensors),
        "lacks the .*(attn_k|k_proj)": replace(file, tensors=fewer),
        "its token .* isn't number": file.with_values({key: tokens[::-1]}),
        "lacks 339 of the tokens": file.with_values({key: [f"<{n}>" for n in tokens]}),
    }
    for message, other in wrong.items():
        other.write(folder / "other.gguf")
        project = around(folder, **QUICK, **route, baseline="other.gguf")
        with pytest.raises(GsqflowError, match=f"other.gguf .*{message}"):
            project.finish()
        assert not (project.output / "layers").exists()


def test_compare_refuses_what_it_would_ignore_and_a_runs_folder(folder):
    files = [folder / "whole.gguf"]
    for changes in ({"target_size": "1MB"}, {"eval": {"tasks": "piqa"}}):
        with pytest.raises(GsqflowError, match="compare has no use for"):
            compare.compare("model", files, changes)
    with pytest.raises(GsqflowError, match="There is no file"):
        compare.compare("model", [folder / "absent.gguf"], {})
    (project := around(folder, **QUICK)).finish("preflight")
    with pytest.raises(GsqflowError, match="holds a run of its own"):
        compare.compare("model", files, {"output": str(project.output)})


@pytest.mark.long
def test_the_command_prints_a_table_or_json_and_scores_no_file_twice(folder):
    project, names = Project(folder), ["secret.gguf", first_part(folder)]
    texts = "{source: evaluation.txt, windows: 2, length: 48, texts: {more: scored.txt}}"
    command = BIN / "gsqflow", "compare", "model", *names, "--config", f"eval={texts}", "threads=1"
    printed = project.call(*command)
    output = folder / "results/model-compare"
    records = {path: path.read_bytes() for path in output.glob("baseline_files/*/result.json")}
    assert len(records) == 2 and not (output / "export").exists()
    page = (output / "report.html").read_text()
    assert names[0] in page and "is unfinished" not in page and "scored yet" not in page
    assert (output / "kl-against-size.png").read_bytes().startswith(b"\x89PNG")

    done = subprocess.run([*command, "--json"], capture_output=True, check=True, cwd=folder)
    scores = json.loads(done.stdout)
    assert all(path.read_bytes() == data for path, data in records.items())
    run = gsqflow.open_run(output)
    for file, whole in zip(scores["files"], [names[0], "whole.gguf"], strict=True):
        for own, split in ((file, "evaluation"), (file["texts"]["more"], "evaluation-more")):
            expected = file_kl(folder / whole, folder / "model", run.tokens(split))
            assert own["kl"] == pytest.approx(expected, rel=1e-3)
            assert f"{own['kl']:.4f} ± {own['kl_stderr']:.4f}" in printed
