"""That a GGUF file loads, chats and stops as the model does, whoever wrote its base."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import gguf
import pytest
from support import llama_cpp
from support.gguf_files import around
from support.llama_cpp import make_wide_model
from support.tiny import make_text, rewrite
from tokenizers import normalizers, processors

from gsqflow.errors import GsqflowError
from gsqflow.evaluation import engine_check
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.local_paths import without_paths
from gsqflow.gguf.repair import repaired
from gsqflow.gguf.writer import unquantized_file
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU

NARROW = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
QUICK = {"gumbel": {"steps": 0}, "quant": {"format": "q4_0", "bits": 4}}
ROUTES = {
    "own": QUICK,
    "base": QUICK | {"gguf": {"base": "base.gguf"}},
    "refined": {"gumbel": {"steps": 0}, "init": {"gguf": "stock.gguf"}},
}
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|over|>{% endfor %}<|turn|>"


def own_file(folder):
    return unquantized_file(BlockModel(folder / "model", CPU), "model", {}, folder)


def with_base(folder, values=None, without=None, **shape):
    """Save a model, and a base file of it with these changes."""
    tokenizer = make_wide_model(folder / "model", **NARROW | {"layers": 1} | shape)
    file = own_file(folder).with_values(values or {})
    tensors = {n: t for n, t in file.tensors.items() if not (without and n.startswith(without))}
    replace(file, tensors=tensors).write(folder / "base.gguf")
    return tokenizer


def values_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def add_turns(tokenizer, folder, template=TURNS, adds_end=False):
    tokenizer.add_tokens(["<|turn|>", "<|over|>"], special_tokens=True)
    tokenizer.chat_template = template
    if adds_end:
        end = tokenizer.eos_token, tokenizer.eos_token_id
        marking = processors.TemplateProcessing(f"$A {end[0]}", None, [end])
        tokenizer.backend_tokenizer.post_processor = marking
    tokenizer.save_pretrained(folder / "model")


@pytest.mark.parametrize("route", ROUTES)
def test_what_a_fine_tune_has_changed_reaches_the_file_and_no_path_does(tmp_path, route):
    paths = {"general.name": "/srv/private/model", "quantize.imatrix.file": "private.dat"}
    stale = {"tokenizer.ggml.add_eos_token": True, "tokenizer.chat_template.tool_use": "old"}
    tokenizer = with_base(tmp_path, paths | stale)
    llama_cpp.call("llama-quantize", tmp_path / "base.gguf", tmp_path / "stock.gguf", "q4_0")
    add_turns(tokenizer, tmp_path, adds_end=True)
    (tmp_path / "model/chat_template.jinja").unlink()
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": TURNS}))
    turn, over = tokenizer.convert_tokens_to_ids(["<|turn|>", "<|over|>"])
    settings = {"eos_token_id": [0, over], "repetition_penalty": 1.5, "top_k": -1}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(settings))

    run = (project := around(tmp_path, **ROUTES[route], max_layers=1)).finish()
    assert run.metrics["llama_cpp"]["problem"] is None
    path = project.output / "export/model.gguf"
    values = values_in(path)
    assert {key: values[key] for key in values if re.search("template|sampling", key)} == {
        "tokenizer.chat_template": TURNS,
        "general.sampling.top_k": -1,
        "general.sampling.penalty_repeat": 1.5,
    }
    assert llama_cpp.tokenize(path, "<|turn|><|over|>") == [turn, over]
    assert llama_cpp.stop_tokens(path) == {0, over}
    assert values["general.name"] == "model" and b"private" not in path.read_bytes()


def served_prompt(path, messages):
    """Return the tokens that llama-server gives the model."""
    llama_cpp.call("llama-server", "--version")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(route, **values):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", route, json.dumps(values))
            return json.load(connection.getresponse())

    command = ["llama-server", "-m", path, "--port", str(port), "-t", "1", "-c", "128", "--jinja"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    prompt = post("/apply-template", messages=messages)["prompt"]
                    return post("/tokenize", content=prompt, add_special=True)["tokens"]
                except (OSError, KeyError):  # it is still loading
                    time.sleep(0.05)
        finally:
            server.kill()
    raise AssertionError("llama-server didn't take the file")


@pytest.mark.long
@pytest.mark.parametrize(
    ("splitter", "opening", "changes"),
    [
        ("sentencepiece", "{{ bos_token }}", {}),
        ("sentencepiece", "", {}),  # whose plain text has a start token, and whose chats have none
        ("llama-bpe", "{{ bos_token }}{{ pad_token }}", {"bos_token": None, "pad_token": "!"}),
    ],
)
def test_llama_server_prompts_as_transformers_does(tmp_path, splitter, opening, changes):
    tokenizer = with_base(tmp_path, splitter=splitter)
    for name, token in changes.items():
        setattr(tokenizer, name, token)
    add_turns(tokenizer, tmp_path, opening + TURNS, adds_end=bool(changes))
    model, messages = BlockModel(tmp_path / "model", CPU), [{"role": "user", "content": "in 2024"}]
    repaired(tmp_path / "base.gguf", model).write(tmp_path / "ours.gguf")
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert served_prompt(tmp_path / "ours.gguf", messages) == expected


@pytest.mark.parametrize(
    ("values", "without", "refusal"),
    [
        ({"llama.block_count": 3}, None, "declares 3 layers, and the model has 2"),
        ({}, "blk.1.", "a layer, blk.1, and has no tensors"),
        ({"tokenizer.ggml.tokens": None}, None, "lists 0 tokens, and its embedding has 352"),
        ({"llama.rope.freq_base": 5.0}, None, r"llama\.rope\.freq_base is 5"),
        ({"llama.rope.scaling.factor": 4.0}, None, r"rope\.scaling\.factor is 4"),
        ({"llama.attention.layer_norm_rms_epsilon": 0.5}, None, "epsilon is 0.5"),
        ({"llama.attention.head_count": 1}, None, "head_count is 1, and the model's is 2"),
    ],
)
def test_a_header_that_misdescribes_the_model_is_refused(tmp_path, values, without, refusal):
    with_base(tmp_path, values, without, layers=2)
    with pytest.raises(GsqflowError, match=refusal):
        repaired(tmp_path / "base.gguf", BlockModel(tmp_path / "model", CPU))


LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("of_base", "of_model", "refusal"),
    [
        (LLAMA3, PLAIN_ROPE, "it has rope_freqs"),
        (LLAMA3, LLAMA3 | {"factor": 2.0}, "of other rotary settings"),
        (PLAIN_ROPE, LLAMA3, "it lacks rope_freqs"),
        (PLAIN_ROPE, PLAIN_ROPE | {"partial_rotary_factor": 0.5}, "dimension_count is 32"),
    ],
)
def test_a_base_with_other_rotary_settings_is_refused(tmp_path, of_base, of_model, refusal):
    with_base(tmp_path, rope_parameters=of_base)
    repaired(tmp_path / "base.gguf", BlockModel(tmp_path / "model", CPU))
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": of_model}))
    with pytest.raises(GsqflowError, match=refusal):
        repaired(tmp_path / "base.gguf", BlockModel(tmp_path / "model", CPU))


def test_a_base_that_numbers_the_tokens_otherwise_is_refused(tmp_path):
    with_base(tmp_path)
    tokens = (file := own_file(tmp_path)).value("tokenizer.ggml.tokens")
    tokens[50], tokens[51] = tokens[51], tokens[50]
    file.with_values({"tokenizer.ggml.tokens": tokens}).write(tmp_path / "base.gguf")
    with pytest.raises(GsqflowError, match=r"isn't number 5[01]"):
        repaired(tmp_path / "base.gguf", BlockModel(tmp_path / "model", CPU))


@pytest.mark.parametrize("route", ["base", "refined"])
def test_a_file_is_held_to_the_model_without_llama_cpp_too(tmp_path, route, monkeypatch):
    with_base(tmp_path)
    llama_cpp.call("llama-quantize", tmp_path / "base.gguf", tmp_path / "stock.gguf", "q4_0")
    llama_cpp.hide(monkeypatch)
    (tmp_path / "model/generation_config.json").write_text('{"num_beams": 2}')
    with pytest.raises(GsqflowError, match="generates with num_beams"):
        around(tmp_path, **ROUTES[route]).finish(until="preflight")


def test_an_absent_mtp_layer_and_misread_settings_are_repaired(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
    misread = {f"llama.rope.{key}": None for key in ("freq_base", "scaling.type", "scaling.factor")}
    misread["tokenizer.ggml.pre"] = "qwen2"
    declared = {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    with_base(tmp_path, misread | declared, rope_parameters=rope)
    run = (project := around(tmp_path, **ROUTES["base"])).finish()
    values = values_in(project.output / "export/model.gguf")
    assert [values[key] for key in (*misread, *declared)] == [100, "linear", 2, "llama-bpe", 1, 0]
    llama_cpp.tokenize(tmp_path / "base.gguf", "a")  # which needs the programs
    assert run.metrics["llama_cpp"]["problem"] is None


@pytest.mark.parametrize(
    ("values", "refusal"),
    [
        ({"llama.context_length": None}, "it didn't run"),
        ({"llama.rope.scaling.attn_factor": 3.0}, "its logits are at a KL of"),
        ({"tokenizer.ggml.pre": "starcoder"}, "splits text into other tokens"),
    ],
)
def test_a_base_that_llama_cpp_runs_otherwise_is_refused_at_once(tmp_path, values, refusal):
    with_base(tmp_path, values, initializer_range=0.2)
    llama_cpp.tokenize(tmp_path / "base.gguf", "a")
    with pytest.raises(GsqflowError, match=refusal):
        around(tmp_path, **ROUTES["base"]).finish(until="match")


def test_a_chat_prompt_that_llama_cpp_changes_is_noticed(tmp_path):
    add_turns(with_base(tmp_path), tmp_path)  # of whose tokens the file knows nothing
    llama_cpp.tokenize(tmp_path / "base.gguf", "a")
    model = BlockModel(tmp_path / "model", CPU)
    checked = engine_check.check_in_llama_cpp(tmp_path / "base.gguf", model, tmp_path)
    assert "its chat prompt has the special tokens []" in checked["llama_cpp"]["problem"]


def replace_program(folder, script, monkeypatch):
    (program := folder / "llama-perplexity").write_text(f"#!/bin/sh\n{script}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize("route", ["own", "refined"])
def test_a_llama_cpp_that_lacks_the_family_is_met_before_any_layer(tmp_path, route, monkeypatch):
    with_base(tmp_path)
    llama_cpp.call("llama-quantize", tmp_path / "base.gguf", tmp_path / "stock.gguf", "q4_0")
    complaint = "echo 'error loading model: unknown model architecture' >&2; seq 9 >&2; exit 1"
    replace_program(tmp_path, complaint, monkeypatch)
    with pytest.raises(GsqflowError, match="unknown model architecture"):
        around(tmp_path, **ROUTES[route]).finish(until="preflight")


def test_a_model_that_8_bit_activations_move_is_no_false_alarm(tmp_path, monkeypatch):
    llama_cpp.call("llama-perplexity", "--version")
    # A build with BLAS rounds nothing in larger batches.
    real = shutil.which("llama-perplexity")
    replace_program(tmp_path, f'exec {real} "$@" --ubatch-size 8', monkeypatch)
    tokenizer = make_wide_model(tmp_path / "model")

    def with_outlier(tensors):
        tensors["model.norm.weight"][0] = 300
        tensors["lm_head.weight"][:, 0] = 0

    rewrite(tmp_path / "model", with_outlier)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.save_pretrained(tmp_path / "model")
    project = around(tmp_path, init="rtn", gumbel={"steps": 0}, quant={"format": "q2_k", "bits": 2})
    (tmp_path / "evaluation.txt").write_text(make_text("other", 100).replace("e", "e\u0301"))
    checked = project.finish().metrics["llama_cpp"]
    assert checked["kl"] > engine_check.MOST_KL and checked["problem"] is None


def test_target_size_counts_the_repaired_header_and_a_new_one_retrains_nothing(tmp_path):
    with_base(tmp_path)
    (template := tmp_path / "model/chat_template.jinja").write_text("{# " + 3000 * "x" + " #}a")
    size = {"target_size": 57_000, "probe": {"sequences": 2}, "quant": {"bits": 3}}
    project = around(tmp_path, **ROUTES["base"] | size)
    sizes = []
    for _ in range(2):
        project.finish(until="export")
        sizes.append((project.output / "export/model.gguf").stat().st_size)
        assert sizes[-1] == project.read("allocate/result.json")["figures"]["model_bytes"] <= 57_000
        template.write_text("a")  # which leaves room for larger types
    assert sizes[0] - sizes[1] > 2900
    assert "allocate" in project.computed and not any("pack" in name for name in project.computed)


@pytest.mark.parametrize("changed", ["conversion/llama.py", "gguf-py/gguf/a.py", "model/README.md"])
def test_the_converter_needs_no_link_and_is_known_by_all_that_it_reads(
    tmp_path, changed, monkeypatch
):
    with_base(tmp_path)
    (tmp_path / "convert.py").write_text(
        f"import shutil, sys\nshutil.copy({str(tmp_path / 'base.gguf')!r}, sys.argv[-1])"
    )
    monkeypatch.delattr("os.symlink")
    (tmp_path / changed).parent.mkdir(parents=True, exist_ok=True)
    project, keys = around(tmp_path, **QUICK, gguf={"converter": "convert.py"}), []
    for text in ("# old", "# newer"):
        (tmp_path / changed).write_text(text)
        keys.append({name: job.key for name, job in project.survey().plan.jobs.items()})
    moved = {name for name in keys[0] if keys[0][name] != keys[1][name]}
    assert moved == {"convert", "match", "trim", "preflight", "export", "evaluate"}
    if changed == "model/README.md":  # once, since the launcher is slow to start
        project.finish(until="convert")


@pytest.mark.parametrize(
    "path",
    [
        *("/srv/private/step-900", "~/private", "../private", "runs/private/v2", "/private"),
        *(r"C:\private\model", "data/private.jsonl", "file:///private", "/srv/my private/a"),
    ],
)
def test_paths_are_dropped_however_the_converter_has_spelled_them(tmp_path, path):
    card = {
        "model_name": path,
        "description": f"Trained from {path} for a day",
        "base_model": [path, "acme/public-7b"],
        "datasets": [path],
        "tags": ["chat", f"base_model:adapter:{path}"],
        "license_link": "https://huggingface.co/acme/public-7b/blob/main/LICENSE.txt",
    }
    with closing(gguf.GGUFWriter(tmp_path / "before.gguf", "clip")) as writer:
        metadata = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), card)
        metadata.name = f"{path}/model"
        metadata.set_gguf_meta_model(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    without_paths(GgufFile.open(tmp_path / "before.gguf")).write(after := tmp_path / "after.gguf")
    assert b"private" not in after.read_bytes().lower()
    values = values_in(after)
    assert values["general.base_model.count"] == 1 and values["general.tags"] == ["chat"]
    assert values["general.base_model.0.repo_url"] == "https://huggingface.co/acme/public-7b"
    assert values["general.license.link"] == card["license_link"]
