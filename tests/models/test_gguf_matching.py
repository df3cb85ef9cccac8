"""That each weight lands in its own tensor of a base file, and that the rest is the model's."""

import json

import gguf
import numpy as np
import pytest
import torch
from support import llama_cpp
from support.families import make_family
from support.gguf_files import around, tensors_of
from support.tiny import make_model, read_weights, rewrite

from gsqflow.errors import GsqflowError
from gsqflow.gguf import matching
from gsqflow.gguf.places import Places
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU

EXPERTS, PROJECTIONS = 3, ("gate", "up", "down")
MIXTURE = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
BASE = {"gguf": {"base": "base.gguf"}, "quant": {"format": "q4_0", "bits": 4}}


@pytest.fixture(autouse=True)
def without_llama_cpp(monkeypatch):
    llama_cpp.hide(monkeypatch)


def converted(folder, architecture):
    """Name and stack a model's tensors as llama.cpp's converter does."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 4), {}
    for key, values in sorted(read_weights(folder / "model").items()):
        before, is_expert, after = key.partition(".experts.")
        key = f"{before}.experts.{after.partition('.')[2]}" if is_expert else key
        name = names.get_name(key, (".weight", ".bias"))
        tensors.setdefault(name, []).append(values.float().numpy())
    return {name: np.stack(each) if "_exps" in name else each[0] for name, each in tensors.items()}


def write_base(folder, architecture, tensors, matrices="BF16"):
    writer = gguf.GGUFWriter(folder / "base.gguf", architecture)
    llama_cpp.describe(writer, folder / "model")
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[matrices if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def places_in(folder, is_converted=False):
    model = BlockModel(folder / "model", CPU)
    return matching.find_places(model, folder / "base.gguf", is_converted, lambda *_: None)


def upcycle(tensors):
    """Every expert is a copy of the shared one, except for one row of the last."""
    for name in PROJECTIONS:
        shared = tensors[f"model.layers.0.mlp.shared_expert.{name}_proj.weight"]
        for expert in range(EXPERTS):
            own = tensors[f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight"] = (
                shared.clone()
            )
        own[5] *= -1


@pytest.mark.parametrize("swapped_by_an_old_match", [False, True])
def test_twin_experts_keep_their_places(tmp_path, monkeypatch, swapped_by_an_old_match):
    rewrite(make_model(tmp_path / "model", "qwen2_moe", layers=1, **MIXTURE), upcycle)
    write_base(tmp_path, "qwen2moe", converted(tmp_path, "QWEN2MOE"))
    project = around(tmp_path, **BASE, gumbel={"steps": 0})
    if swapped_by_an_old_match:
        text = places_in(tmp_path).model_dump_json().replace("shared_expert.", "?")
        old = json.loads(text.replace("experts.0.", "shared_expert.").replace("?", "experts.0."))
        old = Places(**old | {"format": 1, "weights": places_in(tmp_path).weights})
        with monkeypatch.context() as patch:
            patch.setattr("gsqflow.stage_io.io.find_places", lambda *_: old)
            project.finish(until="layers/000/pack")
    ours = project.finish(until="export").block(0).parameters()
    assert not swapped_by_an_old_match or project.computed == {"export"}

    stored = tensors_of(project.output / "export/model.gguf")
    for name in PROJECTIONS:
        shared, routed = (
            gguf.dequantize(each.data, each.tensor_type)
            for each in (stored[f"blk.0.ffn_{name}_{kind}.weight"] for kind in ("shexp", "exps"))
        )
        assert np.array_equal(shared, ours[f"mlp.shared_expert.{name}_proj.weight"])
        for expert in range(EXPERTS):
            assert np.array_equal(routed[expert], ours[f"mlp.experts.{expert}.{name}_proj.weight"])
            assert not np.array_equal(routed[expert], shared)


def make_twins(tensors):
    for name, twin in {
        "self_attn.v_proj": "self_attn.k_proj",
        "mlp.up_proj": "mlp.gate_proj",
        "input_layernorm": "post_attention_layernorm",
    }.items():
        tensors[f"model.layers.0.{name}.weight"] = tensors[f"model.layers.0.{twin}.weight"].clone()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


@pytest.mark.parametrize("step", [1, -1])
def test_names_tell_equal_matrices_and_norms_apart_in_any_order(tmp_path, step):
    rewrite(make_model(tmp_path / "model", "qwen3", layers=1), make_twins)
    write_base(tmp_path, "qwen3", dict([*converted(tmp_path, "QWEN3").items()][::step]))
    found = {name: [p.weight for p in t.pieces] for name, t in places_in(tmp_path).tensors.items()}
    expected = {
        "blk.0.attn_k": "model.layers.0.self_attn.k_proj",
        "blk.0.attn_v": "model.layers.0.self_attn.v_proj",
        "blk.0.ffn_gate": "model.layers.0.mlp.gate_proj",
        "blk.0.ffn_up": "model.layers.0.mlp.up_proj",
        "blk.0.attn_norm": "model.layers.0.input_layernorm",
        "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
        "token_embd": "model.embed_tokens",
        "output": "lm_head",
    }
    assert all(found[f"{name}.weight"] == [f"{own}.weight"] for name, own in expected.items())


def test_twins_that_no_name_tells_apart_are_refused(tmp_path):
    rewrite(make_model(tmp_path / "model", "qwen3", layers=1), make_twins)
    write_base(tmp_path, "imagined", converted(tmp_path, "QWEN3"))
    with pytest.raises(GsqflowError, match="another equals it"):
        around(tmp_path, **BASE, gumbel={"train_norms": False}).finish(until="preflight")


def test_a_base_that_differs_in_one_value_of_any_tensor_is_refused(tmp_path):
    make_model(tmp_path / "model", "qwen2_moe", layers=1, **MIXTURE)
    tensors = converted(tmp_path, "QWEN2MOE")
    assert {"output.weight", "blk.0.ffn_gate_inp.weight", "blk.0.attn_k.bias"} < tensors.keys()
    for name, values in tensors.items():
        changed = values.copy()
        changed.flat[-1] *= 1.02
        write_base(tmp_path, "qwen2moe", tensors | {name: changed})
        with pytest.raises(GsqflowError, match="isn't of this very model"):
            places_in(tmp_path)


@pytest.mark.parametrize(
    ("tied", "change", "refusal"),
    [
        (False, lambda t: t.update({"output.weight": t["output.weight"][::-1]}), "hold the head"),
        (False, lambda t: t.pop("output.weight"), "has no head"),
        (False, lambda t: t.pop("blk.0.attn_k_norm.weight"), r"hold model\.layers\.0\.self_attn"),
        (True, lambda t: t.update({"output.weight": -t["token_embd.weight"]}), "has no output"),
        (True, lambda t: t.update({"blk.0.attn_q.bias": np.ones(64, "f")}), r"has no blk\.0"),
    ],
)
def test_a_base_with_more_or_less_than_the_model_is_refused(tmp_path, tied, change, refusal):
    make_model(tmp_path / "model", "qwen3", layers=1, tie_word_embeddings=tied)
    change(tensors := converted(tmp_path, "QWEN3"))
    write_base(tmp_path, "qwen3", tensors)
    project = around(tmp_path, **BASE, head="bf16")
    with pytest.raises(GsqflowError, match=refusal):
        project.finish()
    assert not project.computed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gains_to_which_a_converter_has_added_one_are_the_models(tmp_path, dtype):
    make_family(tmp_path / "model", "llama", dtype)
    tensors = converted(tmp_path, "LLAMA")
    added_in = np.float16 if dtype == torch.float16 else np.float32
    gains = {n: (v.astype(added_in) + 1).astype("f") for n, v in tensors.items() if v.ndim == 1}
    write_base(tmp_path, "llama", tensors | gains, "F16")
    assert not places_in(tmp_path).missing


@pytest.mark.filterwarnings("ignore:overflow")
def test_weights_that_overflowed_in_the_conversion_are_refused(tmp_path):
    make_model(tmp_path / "model", "qwen3", layers=1)
    rewrite(tmp_path / "model", lambda tensors: tensors["lm_head.weight"][0].fill_(1e5))
    write_base(tmp_path, "qwen3", converted(tmp_path, "QWEN3"), "F16")
    with pytest.raises(GsqflowError, match="too large for f16"):
        places_in(tmp_path, is_converted=True)
