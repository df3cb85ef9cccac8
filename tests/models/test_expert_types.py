"""Routed experts' down projections, which may have another GGUF type than the gate and up."""

import shutil

import pytest
import yaml
from support.gguf_files import tensors_of
from support.sizes import UNTRAINED, exported_bytes, resize
from test_every_byte import planned
from test_gguf_families import distances, through_converter

from gsqflow.errors import GsqflowError

EXPERTS, DOWN = "mlp.experts", "mlp.experts.down_proj"
QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "moe_intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 1024,
}


def expert_types(project, layer):
    tensors = tensors_of(project.output / "export/model.gguf")
    names = (f"blk.{layer}.ffn_{name}_exps.weight" for name in ("gate", "up", "down"))
    return [tensors[name].tensor_type.name.lower() for name in names]


@pytest.mark.parametrize(
    ("types", "export", "message"),
    [
        ({DOWN: None}, "gguf", "must both have quantized GGUF types"),
        ({DOWN: "q8_0", EXPERTS: None}, "gguf", "must both have quantized GGUF types"),
        ({DOWN: "q4_k"}, "gguf", "Q4_K doesn't fit rows that are 384 wide"),
        ({DOWN: "q8_0"}, ["gguf", "hf"], "an hf export needs one type"),
        ({"mlp.experts.up_proj": "q8_0"}, "gguf", "no layer 0 with a linear mlp.experts.up_proj"),
    ],
)
def test_a_type_that_the_down_projections_cannot_have_is_refused(tmp_path, types, export, message):
    with pytest.raises(GsqflowError, match=message):
        planned(tmp_path, QWEN3_MOE, quant={"format": "q4_0"}, formats={0: types}, export=export)


@pytest.mark.long
def test_llama_cpp_computes_what_was_trained_in_two_types(tmp_path):
    formats = {0: {DOWN: "q8_0"}, 1: {EXPERTS: "q5_0", DOWN: "iq4_nl"}}
    project = through_converter(tmp_path, "qwen3_moe", formats=formats)
    resize(project, quant={"format": "q4_0"})
    project.finish()
    assert expert_types(project, 0) == ["q4_0", "q4_0", "q8_0"]
    assert expert_types(project, 1) == ["q5_0", "q5_0", "iq4_nl"]
    from_ours, from_original = distances(project)
    assert from_ours < from_original / 10


@pytest.mark.long
def test_a_size_chooses_two_types_and_its_allocation_can_be_reused(tmp_path):
    project = through_converter(
        tmp_path, "qwen3_moe", **UNTRAINED, export="gguf", target_size="1GB"
    )
    sizes = project.survey().plan.spec.size_range
    target = (3 * sizes.least_bytes + sizes.greatest_bytes) // 4
    resize(project, target_size=target)
    size = exported_bytes(project)
    assert 0.95 * target < size <= target
    path = shutil.copy(project.output / "allocate/allocation.yaml", tmp_path)
    chosen = yaml.safe_load((tmp_path / "allocation.yaml").read_text())["types"]
    expected = [[types[EXPERTS], types[EXPERTS], types[DOWN]] for types in chosen.values()]
    assert [expert_types(project, layer) for layer in chosen] == expected
    assert any(gate != down for gate, _, down in expected)

    resize(project, allocation=str(path))
    assert exported_bytes(project) == size
