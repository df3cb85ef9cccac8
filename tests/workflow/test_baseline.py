"""`baseline: llama-quantize`, with llama.cpp's own programs."""

import json

import gguf
import pytest
import yaml
from support import llama_cpp
from support.gguf_files import around, file_kl, tensors_of, types_of
from support.project import NO_QUANT

from gsqflow.commands import plan
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.stock_files import nearest_recipes
from gsqflow.planning.graph.baseline import IMPORTANCE

QUICK = {"gumbel": {"steps": 0}, "init": "rtn"}
BASELINE = {"baseline": "llama-quantize"}


def test_what_a_baseline_lacks_is_found_in_planning(tmp_path, monkeypatch):
    llama_cpp.make_wide_model(tmp_path / "model", layers=1)
    with pytest.raises(GsqflowError, match="Add `gguf` to `export`"):
        around(tmp_path, **BASELINE).survey()
    monkeypatch.setenv("PATH", str(tmp_path))
    work = around(tmp_path, export="gguf", **BASELINE).survey()  # which is all that `status` does
    with pytest.raises(GsqflowError, match="llama-imatrix and llama-quantize on PATH"):
        plan.gather(work)


def test_a_baseline_that_is_added_retrains_nothing_and_is_scored_like_ours(tmp_path, monkeypatch):
    llama_cpp.call("llama-imatrix", "--version")
    llama_cpp.make_wide_model(tmp_path / "model", layers=1, num_attention_heads=8)
    changes = QUICK | {"quant": NO_QUANT["quant"] | {"format": "q4_0"}, "head": "q4_0"}
    changes |= {"embedding": "q4_0"}
    project = around(tmp_path, **changes)
    project.finish()
    project = around(tmp_path, **changes | BASELINE)
    run = project.finish()
    assert project.computed == {"imatrix", "baseline"}

    files = project.read("baseline/result.json")["figures"]["files"]
    smaller, larger = (each for each in files if each["file"])
    size = (project.output / "model.gguf").stat().st_size
    assert smaller["bytes"] <= size < larger["bytes"] < 1.1 * smaller["bytes"]
    assert smaller["kl"] == min(each["kl"] for each in files if each["bytes"] <= size)
    assert len(list(project.output.glob("baseline/*.gguf"))) == 2 < len(files)
    for each in (smaller, larger):
        path = project.output / "baseline" / each["file"]
        expected = file_kl(path, tmp_path / "model", run.tokens("evaluation"))
        assert each["kl"] == pytest.approx(expected, rel=1e-3)
        assert each["bytes"] == path.stat().st_size
        assert "quantize.imatrix.entries_count" in gguf.GGUFReader(path).fields
        assert str(tmp_path).encode() not in path.read_bytes()
    # llama.cpp has read the training windows, as far as their text gives the same tokens again.
    seen = tensors_of(project.output / "imatrix/imatrix.gguf")["blk.0.attn_q.weight.counts"].data
    assert seen.item() == pytest.approx(8 * 32, abs=32)

    monkeypatch.setenv("PATH", str(tmp_path))
    assert not project.survey().pending


@pytest.mark.long
def test_stock_files_start_from_the_base_file(tmp_path):
    llama_cpp.call("llama-imatrix", "--version")
    llama_cpp.make_wide_model(tmp_path / "model", layers=1, num_attention_heads=8)
    project = around(tmp_path, quant=NO_QUANT["quant"] | {"format": "bf16"})
    project.finish("export")
    marking = "--override-kv", "general.name=str:the base", project.output / "model.gguf"
    llama_cpp.call("llama-quantize", *marking, tmp_path / "base.gguf", "COPY")
    changes = {"quant": NO_QUANT["quant"] | {"format": "q4_0"}, "gguf": {"base": "base.gguf"}}
    project = around(tmp_path, **QUICK | changes | BASELINE)
    windows = project.finish().tokens("evaluation")
    each = next(f for f in project.read("baseline/result.json")["figures"]["files"] if f["file"])
    path = project.output / "baseline" / each["file"]
    assert gguf.GGUFReader(path).fields["general.name"].contents() == "the base"
    assert each["kl"] == pytest.approx(file_kl(path, tmp_path / "model", windows), rel=1e-3)

    llama_cpp.call(
        "llama-gguf-split", "--split-max-tensors", 6, tmp_path / "base.gguf", tmp_path / "p"
    )
    chosen_for = project.output / "imatrix" / IMPORTANCE, each["bytes"]
    split, whole = (tmp_path / name for name in ("p-00001-of-00002.gguf", "base.gguf"))
    assert nearest_recipes(split, *chosen_for) == nearest_recipes(whole, *chosen_for)


@pytest.mark.long
def test_a_ladder_with_a_baseline_gives_one_release(tmp_path):
    """The model is tied and its rows aren't whole 256s, so that stock's mixes fall back."""
    llama_cpp.call("llama-imatrix", "--version")
    llama_cpp.make_wide_model(
        tmp_path / "model", layers=1, hidden_size=288, tie_word_embeddings=True
    )
    sizes = {"270kB": 270_000, "330kB": 330_000}
    project = around(tmp_path, target_size=list(sizes), **QUICK | NO_QUANT | BASELINE)
    project.gsqflow("run")
    folder = project.output / "release"
    files = sorted(folder.glob("*.gguf"), key=lambda path: path.stat().st_size)
    expected = {
        "README.md",
        "Modelfile",
        "template",
        "params",
        "kl-against-size.png",
        "allocations",
        "tensor-types",
    }
    assert {path.name for path in folder.iterdir()} == expected | {path.name for path in files}
    card = (folder / "README.md").read_text()
    assert "(kl-against-size.png)" in card and "target_size: [270kB, 330kB]" in card
    for path, (variant, size) in zip(files, sizes.items(), strict=True):
        own = project.output / "variants" / variant
        assert path.read_bytes() == (own / "model.gguf").read_bytes()
        assert path.stat().st_size <= size
        allocation = yaml.safe_load((folder / f"allocations/{path.stem}.yaml").read_text())
        assert allocation["types"][0]["mlp.up_proj"] == types_of(path)["blk.0.ffn_up"]
        stock = json.loads((own / "baseline/result.json").read_text())["figures"]["files"]
        assert any(each["bytes"] <= size for each in stock)
        assert all(f"{each['kl']:.4f}" in card for each in stock)
    matrices = sorted(project.output.glob("variants/*/imatrix/imatrix.gguf"))
    assert matrices[0].samefile(matrices[1])
