"""Rewritten models, against their originals in transformers."""

import math
from functools import partial

import pytest
import torch
from support.families import edit_config, make_family, stock_class, stock_load, to_mxfp4
from support.llama_cpp import VOCABULARY
from support.odd_models import ODD_MODELS, make_odd_model, rewritten
from support.tiny import read_weights, rewrite
from transformers import AutoConfig

from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite import proof
from gsqflow.models.rewrite.families import FAMILIES, family_name
from gsqflow.models.rewrite.widths import can_rewrite, odd_widths, rewritten_config
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import CPU, Checkpoint

SMOL = {
    "model_type": "llama",
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_hidden_layers": 32,
}


@torch.no_grad()
def assert_same_logits(original, folder):
    model = stock_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    tokens = torch.randint(1, VOCABULARY, (2, 16))
    expected, actual = (each(input_ids=tokens).logits for each in (original, model))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def proof_of(folder, other):
    windows = torch.randint(1, VOCABULARY, (2, 32))
    return proof.prove(BlockModel(folder, CPU), BlockModel(other, CPU), windows)


@pytest.mark.parametrize("name", ODD_MODELS)
def test_a_padded_model_has_whole_blocks_and_the_same_logits(tmp_path, name):
    original = make_odd_model(folder := tmp_path / "model", name, torch.float32)
    assert list(odd_widths(read_model_config(folder))) == ODD_MODELS[name][2].split()
    padded = rewritten(folder)
    assert not odd_widths(read_model_config(padded))
    assert_same_logits(original, padded)


def test_every_family_that_can_be_rewritten_is_tested():
    tested = {family_name({"model_type": family}) for family, *_ in ODD_MODELS.values()}
    assert FAMILIES.keys() <= tested


@pytest.mark.parametrize("widths", [[], ["hidden"], ["experts"], ["shared_experts"]])
def test_each_width_is_padded_on_its_own(tmp_path, widths):
    original = make_odd_model(folder := tmp_path / "model", "nemotron_h_moe", torch.float32)
    before, after = (odd_widths(read_model_config(f)) for f in (folder, rewritten(folder, widths)))
    assert before.keys() - after.keys() == set(widths)
    assert_same_logits(original, tmp_path / "rewritten")


def test_a_llama_whose_heads_dont_divide_its_new_width_becomes_a_mistral():
    assert odd_widths(SMOL) == {"hidden": (960, 1024)}
    assert rewritten_config(SMOL, []) == SMOL
    config = AutoConfig.for_model(**rewritten_config(SMOL, ["hidden"]))
    assert (config.model_type, config.sliding_window) == ("mistral", None)
    assert (config.hidden_size, config.head_dim, config.num_key_value_heads) == (1024, 64, 15)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True},  # which no Mistral has
        {"model_type": "gemma3_text"},
        {"model_type": "gpt_neox"},
        {"gsqflow_reasoning": {"latents": 1, "tokens": [1, 2, 3]}},
    ],
)
def test_a_stream_that_cant_be_widened_isnt_offered(changes):
    assert odd_widths(SMOL | changes) == {}
    assert can_rewrite(SMOL | changes) == (changes.get("model_type") != "gpt_neox")


def test_the_costliest_channels_are_split(tmp_path):
    make_family(folder := tmp_path / "model", "llama", hidden_size=252, vocab_size=VOCABULARY)
    loud = [3, 50, 100, 200]

    def change(tensors):
        for key, tensor in tensors.items():
            if key.endswith("layernorm.weight"):
                tensor[loud] *= 20

    rewrite(folder, change)
    weights = read_weights(rewritten(folder, ["hidden"]))
    table = weights["model.embed_tokens.weight"].T
    twins = [n for n in range(252) if any(torch.equal(table[n], twin) for twin in table[252:])]
    assert twins == loud


def test_mxfp4_experts_keep_their_type_and_their_values(tmp_path):
    make_odd_model(folder := tmp_path / "model", "gpt_oss")
    dense, padded = to_mxfp4(folder), rewritten(folder)
    checkpoint = Checkpoint.of_model(padded)
    assert read_model_config(padded)["quantization_config"] == {"quant_method": "mxfp4"}
    assert checkpoint.quantized == dense.keys()
    for key, weights in dense.items():
        values = checkpoint.read(key)
        assert values.shape[1:] == (256, 512 if "gate_up" in key else 256)
        assert torch.equal(values[*map(slice, weights.shape)], weights.float())
        assert values.count_nonzero() == weights.count_nonzero()
    assert proof_of(folder, padded).holds


def test_an_fp8_source_is_written_dense(tmp_path):
    make_odd_model(folder := tmp_path / "model", "qwen3")

    def to_fp8(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.full((1, 1), 1 / 64)

    rewrite(folder, to_fp8)
    edit_config(folder, lambda values: values.update(quantization_config={"quant_method": "fp8"}))
    padded = rewritten(folder)
    assert "quantization_config" not in read_model_config(padded)
    assert {tensor.dtype for tensor in read_weights(padded).values()} == {torch.bfloat16}
    assert proof_of(folder, padded).holds


def test_weights_that_config_json_names_are_written_under_the_usual_name(tmp_path):
    original = make_odd_model(folder := tmp_path / "model", "qwen3", torch.float32)
    rewrite(folder, lambda tensors: None)
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    edit_config(folder, lambda values: values.update(transformers_weights="other.safetensors"))
    assert_same_logits(original, rewritten(folder))


def test_dead_channels_stay_finite(tmp_path):
    make_odd_model(folder := tmp_path / "model", "qwen3", torch.float32)

    def change(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:5] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][:, :5] = 0
        tensors["model.layers.1.self_attn.v_proj.weight"][:] = 0
        tensors["model.layers.1.self_attn.o_proj.weight"][:] = 0

    rewrite(folder, change)
    assert_same_logits(stock_load(folder), rewritten(folder))


@pytest.fixture
def pair(tmp_path):
    make_odd_model(folder := tmp_path / "model", "llama")
    return folder, rewritten(folder)


def test_the_proof_gives_the_kl_that_transformers_gives(pair):
    windows = torch.randint(1, VOCABULARY, (3, 64))
    with torch.no_grad():
        theirs, ours = (stock_load(f)(input_ids=windows).logits.log_softmax(-1) for f in pair)
    expected = torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True) / 192
    found = proof.prove(*(BlockModel(folder, CPU) for folder in pair), windows)
    assert found.holds and found.kl == pytest.approx(float(expected), rel=0.02)


def test_a_sensitive_model_may_differ_by_what_bfloat16_costs_it(pair, monkeypatch):
    monkeypatch.setattr(proof, "NEGLIGIBLE_KL", 1e-9)
    found = proof_of(*pair)
    assert 1e-9 < found.kl < found.limit < 10 * found.kl


def spoil(key, change, tensors):
    tensors[key] = change(tensors[key])


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("model.norm.weight", lambda gains: gains * (256 / 96) ** 0.5),
        ("model.layers.1.mlp.down_proj.weight", lambda w: w * (torch.arange(256) < 160)),
        ("model.layers.0.self_attn.v_proj.weight", lambda rows: rows * 1.1),
        ("model.layers.0.self_attn.o_proj.bias", lambda bias: bias[:96]),
        ("model.layers.0.input_layernorm.weight", lambda gains: gains * math.nan),
    ],
    ids=["gains not shrunk", "twins lost", "rows changed", "not padded", "not a number"],
)
def test_the_proof_fails_on_a_wrong_rewrite(pair, key, change):
    rewrite(pair[1], partial(spoil, key, change))
    found = proof_of(*pair)
    assert not found.holds and found.kl > found.limit
