"""Fine-tunes as transformers saves them, through llama.cpp's real converter."""

import json

import gguf
import pytest
from support import converter, llama_cpp
from support.families import make_family
from support.gguf_files import around
from support.llama_cpp import VOCABULARY, byte_level, make_wide_model
from support.tiny import make_model

from gsqflow.gguf.repair import repaired
from gsqflow.gguf.writer import unquantized_file
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU

pytestmark = pytest.mark.long


def converted(folder, until="match"):
    """Run up to `match`, which refuses a file that llama.cpp runs otherwise than transformers."""
    converter.require()
    llama_cpp.call("llama-perplexity", "--version")
    stated = {"quant": {"format": "q8_0", "bits": 8}, "gumbel": {"steps": 0}}
    (project := around(folder, **stated, gguf={"converter": converter.__file__})).finish(until)
    return project


def values_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def test_our_writer_states_all_that_the_converter_does_of_function_and_chat(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    model = tmp_path / "model"
    tokenizer = make_wide_model(model, splitter="gpt-2", layers=1, rope_parameters=rope)
    tokenizer.add_tokens(["<|over|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.pad_token = "<|over|>"
    tokenizer.chat_template = {"default": "a{{ messages[0].content }}", "tool-use": "b"}
    tokenizer.save_pretrained(model)
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.25, "sequence": "top_k"}
    sampling |= dict.fromkeys(("xtc_probability", "xtc_threshold", "mirostat_eta"), 0.5)
    sampling |= {"penalty_last_n": 8, "penalty_repeat": 1.5, "mirostat": 1, "mirostat_tau": 2.0}
    (model / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": [0, 5]}))
    (model / "README.md").write_text("---\nlicense: mit\ndatasets: [/srv/private/a.jsonl]\n---\n")
    base = converted(tmp_path).output / "convert/base.gguf"

    original = BlockModel(model, CPU)
    unquantized_file(original, "model", {"": "bf16"}, tmp_path).write(own := tmp_path / "own.gguf")
    repaired(base, original).write(export := tmp_path / "export.gguf")
    assert b"private" in base.read_bytes() and b"private" not in export.read_bytes().lower()
    ours, theirs, exported = map(values_in, (own, base, export))
    descriptive = {"GGUF.kv_count", "general.type", "general.size_label", "general.license"}
    for values in (ours, theirs, exported):
        for key in [key for key in values if key in descriptive or ".dataset." in key]:
            del values[key]
    assert theirs.items() <= exported.items() and exported == ours
    factors = (gguf.GGUFReader(path).tensors for path in (own, base))
    first, second = (next(t.data for t in each if "rope" in t.name) for each in factors)
    assert first == pytest.approx(second, rel=1e-5)


def test_a_fine_tune_without_its_mtp_layer_runs(tmp_path):
    heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    make_family(
        tmp_path / "model", "qwen3_5", vocab_size=VOCABULARY, mtp_num_hidden_layers=1, **heads
    )
    byte_level("gpt-2").save_pretrained(tmp_path / "model")
    project = converted(tmp_path, until="evaluate")
    assert project.read("evaluate/metrics.json")["llama_cpp"]["problem"] is None


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4}
HYBRID = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8}
HYBRID |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
        ("granitemoehybrid", HYBRID),
    ],
)
def test_config_json_as_transformers_saves_it_is_read_rightly(tmp_path, family, changes):
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024, "pad_token_id": 0}
    make_model(tmp_path / "model", family, layers=2, **sizes | changes)
    byte_level("gpt-2").save_pretrained(tmp_path / "model")
    converted(tmp_path)
