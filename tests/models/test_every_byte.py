"""Embeddings by layer, blocks for further tokens and MXFP4 experts, in the plan and the file."""

import json

import gguf
import numpy as np
import pytest
import torch
import yaml
from recipes import SHAPES
from support.families import make_family, stock_load, to_mxfp4
from support.gguf_files import around, divergence, tensors_of
from support.llama_cpp import call, planned_types
from support.project import LEFT_OUT, NO_QUANT
from support.sizes import UNTRAINED, assert_the_range_is_true, exported_bytes, resize
from test_gguf_families import CHANGES, distances, through_converter

import gsqflow
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.store.survey import survey

WIDE = {"hidden_size": 256, "intermediate_size": 256}
GEMMA4_E2B = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size": 262144,
    "tie_word_embeddings": True,
}
GPT_OSS_20B = SHAPES["gpt-oss-20b"] | {
    "architectures": ["GptOssForCausalLM"],
    "quantization_config": {"quant_method": "mxfp4"},
}
PER_LAYER = "per_layer_token_embd.weight"


def planned(folder, values, **config):
    (folder / "config.json").write_text(json.dumps(values))
    return survey(Config(model=str(folder), output=str(folder.with_name("out")), **config)).plan


def exported(project):
    exported_bytes(project)
    return tensors_of(project.output / "export/model.gguf")


def as_an_earlier_release_left_it(project):
    """Take the keys out of the manifests that such a release doesn't know."""
    for path in [project.output / "manifest.json", *project.output.glob(".work/manifests/*")]:
        manifest = json.loads(path.read_text())
        for values in (manifest["config"], manifest["stated"]):
            values.pop("per_layer_embedding", None)
            values["gguf"].pop("keep_mxfp4", None)
        path.write_text(json.dumps(manifest))
    values = yaml.safe_load(project.config.read_text())
    values.pop("per_layer_embedding", None)
    values["gguf"].pop("keep_mxfp4", None)
    project.config.write_text(yaml.safe_dump(values))


def test_gemma_4_e2b_gets_below_stocks_size(tmp_path):
    plan = planned(tmp_path, GEMMA4_E2B, target_size="2.5GB")
    sizes = plan.spec.size_range
    assert sizes.weights == pytest.approx(4.63e9, rel=0.01) and sizes.least_bytes < 1e9
    assert plan.jobs["per_layer_embedding"] in plan.jobs["capture"].inputs("tables")
    with pytest.raises(GsqflowError, match=r"at least 5\.\d+ GB"):
        planned(tmp_path, GEMMA4_E2B, target_size="2.5GB", per_layer_embedding="bf16")


@pytest.mark.parametrize(
    ("config", "is_kept"),
    [
        ({"target_size": "12.1GB"}, True),
        ({"quant": {"format": "q3_k_m"}}, True),
        ({"quant": {"format": "iq2_s"}}, True),  # which these rows would turn into IQ4_NL
        ({"quant": {"format": "q8_0"}, "gguf": {"keep_mxfp4": False}}, False),
        ({"quant": {"format": "q4_0"}, "formats": {"exps": "q5_0"}}, False),
    ],
)
def test_gpt_oss_keeps_its_experts_unless_it_is_told_otherwise(tmp_path, config, is_kept):
    plan = planned(tmp_path, GPT_OSS_20B, **config)
    assert any(job.declaration.on_experts for job in plan.jobs.values()) != is_kept
    if sizes := plan.spec.size_range:
        experts = 24 * 32 * 3 * 2880**2 // 32 * 17
        assert sizes.greatest["the source's MXFP4"] == experts


def test_only_what_is_in_mxfp4_can_be_kept_in_it(tmp_path):
    with pytest.raises(GsqflowError, match="isn't in MXFP4"):
        planned(tmp_path, GPT_OSS_20B, formats={0: {"self_attn.q_proj": "mxfp4"}})


@torch.no_grad()
def kl_of_rounding(project, table):
    """Return what Q5_0, as the gguf library rounds, adds in one table on the measured windows."""
    model, kind = stock_load(project.folder / "model"), gguf.GGMLQuantizationType.Q5_0
    windows = gsqflow.open_run(project.output).tokens().long()[:16]
    (weight,) = (each for key, each in model.named_parameters() if key.endswith(f"{table}.weight"))
    expected = model(windows).logits.log_softmax(-1)
    weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    return divergence(expected, model(windows).logits.log_softmax(-1))


@pytest.mark.parametrize(
    ("family", "changes"), [("granitemoe", {"embedding_multiplier": 12}), ("gemma4_moe", {})]
)
def test_a_multiplied_embeddings_measured_cost_is_the_kl_that_it_adds(tmp_path, family, changes):
    """Granite multiplies outside the module, and Gemma within it."""
    make_family(
        tmp_path / "model", family, initializer_range=0.02, tie_word_embeddings=False, **changes
    )
    config = {"quant": {"bits": LEFT_OUT}, "target_size": "1GB", "probe": {"bits": [4, 5]}}
    project = around(tmp_path, export="hf", **config)
    project.finish("measure")
    cost = project.read("measure/costs.json")["tables"]["embedding"]["5"]
    assert 0.5 < cost / kl_of_rounding(project, "embed_tokens") < 2


@pytest.mark.long
def test_the_embedding_by_layer_has_stocks_type_and_reaches_stocks_size(tmp_path, monkeypatch):
    monkeypatch.setitem(CHANGES, "gemma4", CHANGES["gemma4"] | {"hidden_size_per_layer_input": 64})
    quant = NO_QUANT["quant"] | {"format": "q4_k_m"}
    project = through_converter(tmp_path, "gemma4", quant=quant, **UNTRAINED)
    metrics, base = project.finish().metrics, project.output / "convert/base.gguf"
    ours = tensors_of(project.output / "model.gguf")[PER_LAYER].tensor_type.name
    assert ours.lower() == planned_types(base, "Q4_K_M")[PER_LAYER] == "q6_k"
    assert metrics["kl"] == pytest.approx(metrics["exports"]["dense"]["kl"], rel=0.1)
    from_ours, from_original = distances(project)
    assert from_ours < from_original / 10

    call("llama-quantize", base, tmp_path / "stock.gguf", "Q4_K_M", 1)
    resize(project, quant={}, target_size=(size := (tmp_path / "stock.gguf").stat().st_size))
    assert exported_bytes(project) <= size
    cost = project.read("measure/costs.json")["tables"]["per_layer_embedding"]["q5_k"]
    assert 0.4 < cost / kl_of_rounding(project, "embed_tokens_per_layer") < 2
    allocation = yaml.safe_load((project.output / "allocation.yaml").read_text())
    assert (
        allocation["per_layer_embedding"] == exported(project)[PER_LAYER].tensor_type.name.lower()
    )

    resize(project, per_layer_embedding="bf16", target_size="1GB")
    project.finish("layers/001/pack")
    as_an_earlier_release_left_it(project)
    assert exported(project)[PER_LAYER].tensor_type.name == "BF16"
    assert "layers/001/pack" not in project.computed


@pytest.mark.long
def test_blocks_for_further_tokens_are_rounded_and_counted(tmp_path):
    quant = NO_QUANT["quant"] | {"format": "q5_0"}
    formats = {r"blk\.4\.attn_v": "q8_0", r"blk\.4\.attn_k\.": "bf16"}
    project = through_converter(tmp_path, "qwen3_5", quant=quant, formats=formats, **UNTRAINED)
    ours, base = exported(project), tensors_of(project.output / "convert/base.gguf")
    types = {n: t.tensor_type.name for n, t in ours.items() if n.startswith("blk.4.")}
    assert (types["blk.4.attn_v.weight"], types["blk.4.attn_k.weight"]) == ("Q8_0", "BF16")
    for name in ("blk.4.ffn_down.weight", "blk.4.nextn.eh_proj.weight"):
        actual, expected = (
            gguf.dequantize(f[name].data, f[name].tensor_type) for f in (ours, base)
        )
        assert types[name] == "Q5_0"
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)

    resize(project, quant={}, formats={}, export="gguf")
    assert_the_range_is_true(project, slack=12_000)


@pytest.mark.long
def test_mxfp4_experts_are_kept_bit_for_bit_until_a_smaller_type_is_needed(tmp_path, monkeypatch):
    monkeypatch.setitem(CHANGES, "gpt_oss", CHANGES["gpt_oss"] | WIDE)
    project = through_converter(tmp_path, "gpt_oss", export="gguf", target_size="1GB", **UNTRAINED)
    to_mxfp4(tmp_path / "model")
    assert_the_range_is_true(project, slack=12_000)
    resize(project, target_size="1GB")
    assert project.finish().metrics["kl"] < 0.01
    ours, base = exported(project), tensors_of(project.output / "convert/base.gguf")
    experts = [name for name in ours if name.endswith("_exps.weight")]
    assert len(experts) == 6
    for name in experts:
        assert ours[name].tensor_type.name == "MXFP4"
        assert ours[name].data.tobytes() == base[name].data.tobytes()
    assert "the source's kept" in project.gsqflow("status")

    resize(project, target_size="2.5bpw")
    ours = exported(project)
    assert all(ours[name].n_bytes < base[name].n_bytes for name in experts)

    converting = yaml.safe_load(project.config.read_text())["gguf"]
    resize(project, quant={"format": "q4_k_m"}, gguf=converting | {"keep_mxfp4": False})
    project.finish("layers/000/pack")
    as_an_earlier_release_left_it(project)
    assert exported(project)[experts[0]].tensor_type.name == "Q4_K"
    assert "layers/000/pack" not in project.computed
