"""`gsqflow.load` on a GGUF output. test_gguf_families.py does the same for every family."""

import json
import shutil

import pytest
import torch
from support import llama_cpp
from support.gguf_files import around, model_from
from support.project import NO_QUANT
from transformers import AutoTokenizer

import gsqflow
from gsqflow.errors import GsqflowError

QUICK = {"gumbel": {"steps": 0}, "init": "rtn", "quant": NO_QUANT["quant"] | {"format": "q4_0"}}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    llama_cpp.make_wide_model(folder / "model", layers=1, tie_word_embeddings=True, **NARROW)
    (project := around(folder, **QUICK)).finish()
    return project


@torch.no_grad()
def test_a_file_opens_as_it_was_scored_wherever_it_is_moved(project, tmp_path):
    run = gsqflow.open_run(project.output)
    windows = run.tokens("evaluation").long()
    expected = model_from(project.output / "model.gguf", project.folder / "model")
    shutil.copy(project.output / "model.gguf", tmp_path / "renamed.gguf")
    shutil.copytree(project.output / "gguf-extras", tmp_path / "gguf-extras")
    (project.folder / "model").rename(project.folder / "away")
    try:
        paths = project.output, project.output / "model.gguf", tmp_path / "renamed.gguf"
        models = [gsqflow.load(path, "float32") for path in paths]
        assert gsqflow.load(tmp_path).dtype == torch.bfloat16
    finally:
        (project.folder / "away").rename(project.folder / "model")
    for model in models:
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    loss = models[0](windows, labels=windows).loss
    assert float(loss.exp()) == pytest.approx(run.metrics["perplexity"], rel=1e-4)
    prompt = AutoTokenizer.from_pretrained(tmp_path / "gguf-extras")("abc", return_tensors="pt")
    ours, theirs = (each.generate(**prompt, max_new_tokens=6) for each in (models[0], expected))
    assert torch.equal(ours, theirs) and ours.shape[1] > prompt.input_ids.shape[1]


def test_what_keeps_a_file_from_opening_is_named(project, tmp_path):
    file, layout = tmp_path / "model.gguf", tmp_path / "gguf-extras/layout.json"
    with pytest.raises(GsqflowError, match="There is no file"):
        gsqflow.load(file)
    file.write_bytes((project.output / "model.gguf").read_bytes()[:-100])
    with pytest.raises(GsqflowError, match=r"needs the folder gguf-extras/ .* --stage export"):
        gsqflow.load(tmp_path)
    shutil.copytree(project.output / "gguf-extras", layout.parent)
    with pytest.raises(GsqflowError, match="is cut short"):
        gsqflow.load(tmp_path)
    layout.write_text(json.dumps({"format": 2}))
    with pytest.raises(GsqflowError, match="Upgrade gsqflow"):
        gsqflow.load(tmp_path)
