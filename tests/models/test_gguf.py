"""GGUF files through the real stages, read by the gguf library and run by llama.cpp."""

import shutil

import pytest
import torch
from support import llama_cpp
from support.families import make_family
from support.gguf_files import around, assert_it_holds_and_runs_our_weights, file_kl, tensors_of
from support.llama_cpp import make_wide_model
from support.tiny import make_text, rewrite

from gsqflow.commands import plan
from gsqflow.errors import GsqflowError

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e3,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "shape", "changes", "types"),
    [
        (
            "llama",
            {"rope_parameters": LLAMA3, "attention_bias": True},
            {"quant": {"bits": 4}, "export": "gguf"},
            {"q4_0": 14},
        ),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"quant": {"format": "q2_k"}},
            {"q2_k": 12, "q4_0": 2, "q6_k": 1},
        ),
        (
            "qwen3",
            {"rope_parameters": YARN, "head_dim": 64},
            {
                "quant": {"format": "Q3_K", "bits": 3},
                "distill": {"steps": 2, "batch": 2, "train": "codes"},
            },
            {"q3_k": 15, "q6_k": 1},
        ),
        (
            "llama",
            {
                "dtype": torch.float32,
                "rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0},
            },
            {
                "quant": {"bits": "ternary", "group_size": "row", "scale_type": "float16"},
                "export": "gguf",
                "max_layers": 1,
            },
            {"tq1_0": 6, "q4_0": 1},
        ),
    ],
    ids=["q4_0", "q2_k", "q3_k", "tq1_0"],
)
def test_llama_cpp_runs_exactly_our_weights(family, shape, changes, types, tmp_path):
    make_wide_model(tmp_path / "model", family, **shape)
    project = around(tmp_path, gguf={"avoid": "q2_0"}, **changes)
    planned = plan.gather(project.survey())
    run = project.finish()
    assert run.metrics["gguf"]["types"] == types
    assert run.metrics["bits_per_weight"] == planned["bits_per_weight"]
    assert ("2 of 14 linears, 128 wide" in (planned["notice"] or "")) == ("q2_k" in types)
    assert_it_holds_and_runs_our_weights(project, run)


@pytest.mark.parametrize("splitter", ["llama-bpe", "qwen2", "smollm", "gpt-2", "sentencepiece"])
def test_llama_cpp_splits_text_as_the_tokenizer_does(splitter, tmp_path):
    tokenizer = make_wide_model(tmp_path / "model", splitter=splitter, layers=1)
    (tmp_path / "model/chat_template.jinja").unlink()  # test_gguf_metadata.py has chat prompts
    project = around(tmp_path, export="gguf", init="rtn", gumbel={"steps": 0}, include="k_proj")
    project.finish("export")
    path, text = project.output / "model.gguf", f"in 2024 it's 123412, Ü 字!\n\n{make_text(1, 30)}"
    assert llama_cpp.tokenize(path, text) == tokenizer(text).input_ids


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_0"])
def test_a_file_is_refined_in_place_except_for_what_is_excluded(kind, tmp_path):
    make_wide_model(tmp_path / "model")
    project = around(
        tmp_path,
        export="gguf",
        init="rtn",
        gumbel={"steps": 0},
        quant={"bits": 4},
        include="layers.1.mlp.up_proj",
    )
    project.finish("export")
    start = tmp_path / "start.gguf"
    llama_cpp.call(
        "llama-quantize", "--allow-requantize", project.output / "model.gguf", start, kind, 1
    )
    project.configure(
        init={"gguf": "start.gguf"},
        exclude="layers.0.mlp.up_proj",
        eval={"every": 1},
        data={"sequences": 48},
    )
    run = project.finish()
    refined = project.output / "model.gguf"
    assert refined.stat().st_size == start.stat().st_size
    before, after = tensors_of(start), tensors_of(refined)
    first = min(tensor.data_offset for tensor in before.values())
    assert refined.read_bytes()[:first] == start.read_bytes()[:first]
    changed = {name for name in before if (before[name].data != after[name].data).any()}
    quantized = {name for name, t in before.items() if t.tensor_type.name.startswith("Q")}
    assert changed == quantized - {"blk.0.ffn_up.weight"}
    assert_it_holds_and_runs_our_weights(project, run)

    started = file_kl(start, tmp_path / "model", run.tokens("evaluation"))
    assert run.metrics["start_kl"] == pytest.approx(started, rel=1e-3)
    assert run.metrics["kl"] < run.record(0, "score").figures["kl"] < started


def test_a_file_of_another_model_is_refused(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    project = around(tmp_path, export="gguf", init="rtn", gumbel={"steps": 0}, include="k_proj")
    project.finish("export")
    (tmp_path / "start.gguf").write_bytes((project.output / "model.gguf").read_bytes())
    project.configure(init={"gguf": "start.gguf"})
    rewrite(tmp_path / "model", lambda tensors: tensors["model.norm.weight"].mul_(1.02))
    with pytest.raises(GsqflowError, match="another fine-tune"):
        project.finish("preflight")
    make_wide_model(tmp_path / "model", "qwen3", layers=1)
    with pytest.raises(GsqflowError, match="lacks the model's"):
        project.finish("preflight")
    make_wide_model(tmp_path / "model", layers=2)
    with pytest.raises(GsqflowError, match=r"has no blk\.1\."):
        project.survey()


def test_what_gguf_cannot_hold_is_refused_before_any_layer(tmp_path):
    make_family(tmp_path / "model", "qwen3")
    project = around(tmp_path, export="gguf")
    with pytest.raises(GsqflowError, match="a qwen3 file has no sliding window"):
        project.survey()
    shutil.rmtree(tmp_path / "model")
    make_wide_model(tmp_path / "model", layers=1)
    for changes, message in [
        ({"quant": {"format": "q2_k"}, "export": "hf"}, "hf has no Q2_K"),
        ({"quant": {"format": "q3_k"}}, "sets the bits"),
        ({"quant": {"format": "q2_k"}, "target_bits": 3}, "can't go with target_bits"),
        ({"formats": {0: {"mlp.dwon": "q2_k"}}}, "no layer 0 with a linear mlp.dwon"),
        ({"init": {"gguf": "none.gguf"}}, "Can't read none.gguf"),
        ({"init": {"gguf": "config.yaml"}}, "is not a GGUF file"),
    ]:
        project.configure(**changes)
        with pytest.raises(GsqflowError, match=message):
            project.survey()
