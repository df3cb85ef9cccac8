"""Column scales, against the original model in transformers."""

import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.direct import Direct
from support.families import make_family, stock_load
from support.llama_cpp import make_wide_model
from support.project import NO_QUANT
from support.tiny import make_model, read_weights, rewrite

from gsqflow.gguf.checkpoint import GgufCheckpoint
from gsqflow.methods.fisher.columns import column_scales
from gsqflow.methods.init_gguf import InitGguf
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.models.column_scales import ColumnScales
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.report.card import card_of

ALL = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
DENSE = {"export": "dense", "gumbel": {"steps": 0}}


def with_uneven_columns(tensors):
    for key, tensor in tensors.items():
        if key.endswith("_proj.weight"):
            tensor[:, ::16] *= 6


@pytest.mark.parametrize(
    ("family", "changes", "scaled"),
    [
        ("llama", {}, ALL),
        ("qwen2", {}, ALL - {"o_proj"}),  # whose values have a bias
        ("llama", {"mlp_bias": True}, ALL - {"down_proj"}),
        ("gemma3", {}, ALL),  # whose norms add one to their gains
        ("gemma4", {}, ALL - {"o_proj"}),  # which normalizes its values
        ("phi3", {}, {"qkv_proj", "gate_up_proj", "down_proj"}),
        ("qwen3_moe", {}, {"o_proj"}),  # whose norms a router reads
        ("nemotron_h", {"hybrid_override_pattern": "-M*-"}, {"up_proj"}),  # which squares it
        ("gpt2", {}, set()),  # whose norms have biases
    ],
)
@torch.no_grad()
def test_only_scales_that_keep_the_models_function_are_taken(tmp_path, family, changes, scaled):
    original = make_family(tmp_path, family, torch.float32, **changes)
    model, tokens = BlockModel(tmp_path, CPU), torch.randint(1, 250, (2, 20))
    expected = original(input_ids=tokens, use_cache=False).logits

    def squares(layer):
        linears = find_linears(model.blocks[layer]).items()
        return {name: (2 * torch.randn(linear.in_features)).exp() for name, linear in linears}

    (blocks,) = (m for n, m in original.named_modules() if n.endswith(model.blocks_name[5:]) and
                 "vis" not in n)  # fmt: skip
    for layer, parts in enumerate(column_scales(model, tokens, squares)):
        scales, block = ColumnScales.joined(parts), blocks[layer]
        assert layer or {name.rpartition(".")[2] for name in scales.columns} == scaled
        assert all(factors.log().std() > 0.05 for factors in scales.columns.values())
        for name in {*scales.columns, *scales.rows}:
            weight = block.get_submodule(name).weight
            weight.copy_(scales.scaled(name, weight))
        for name, gains in scales.gains.items():
            block.get_parameter(name).copy_(gains)
    actual = original(input_ids=tokens, use_cache=False).logits
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("sequential", [True, False])
def test_they_lower_the_kl_of_a_model_with_uneven_columns(tmp_path, sequential):
    rewrite(make_model(tmp_path / "model", layers=2), with_uneven_columns)
    kls = []
    for is_on in (True, False):
        recipe = {"gptq": {"column_scales": is_on}, "hessian": {"sequential": sequential}}
        project = Direct.around(tmp_path, quant={"bits": 5}, **DENSE | recipe)
        kls.append(project.finish().metrics["kl"])
    assert kls[0] < 0.7 * kls[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"exclude": ["k_proj", "up_proj"]},
        {"gptq": {"column_scales": False}},
        {"gumbel": {"steps": 0, "train_norms": False}},
    ],
)
def test_no_norm_changes_that_a_dense_linear_reads_or_that_is_to_stay(tmp_path, changes):
    model = make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path, quant={"bits": 8}, **DENSE | changes)
    assert project.finish().metrics["kl"] < 1e-3
    ours, theirs = read_weights(project.output / "model-dense"), read_weights(model)
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs if "norm" in key)


def test_training_starts_from_the_scaled_block(tmp_path):
    rewrite(make_model(tmp_path / "model", layers=1), with_uneven_columns)
    project = Direct.around(tmp_path, quant={"bits": 8}, export="dense", gumbel={"steps": 2})
    project.finish()
    losses = project.read("layers/000/gumbel/result.json")["figures"]
    assert losses["inherited_loss"] < 1e-5 < losses["gptq_loss"] < 1e-3
    assert losses["rounded_loss"] < 1e-3 and losses["trained_loss"] < 1e-2
    stock_load(project.output / "model-dense")


def test_a_file_is_refined_under_the_scales_that_it_was_made_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_wide_model(model := tmp_path / "model", layers=1)
    rewrite(model, with_uneven_columns)
    typed = {"quant": NO_QUANT["quant"] | {"format": "q4_0"}, "gumbel": {"steps": 0}}
    project = Direct.around(tmp_path, **typed)
    project.finish()
    (path := tmp_path / "start.gguf").write_bytes((project.output / "model.gguf").read_bytes())
    original = BlockModel(model, CPU)
    with original.block(0) as block:
        stored = load_file(project.output / "fisher/columns-000.safetensors")
        used = ColumnScales.among(stored, block.linears)
        found = InitGguf(GgufCheckpoint(path, original)).column_scales(block, block.linears)
        for name, weight in block.weights.items():
            ours, theirs = (each.scaled(name, weight) for each in (found, used))
            assert (ours - theirs).norm() < 0.05 * theirs.norm() < (weight - theirs).norm()

    values = yaml.safe_load(project.config.read_text()) | {"init": {"gguf": "start.gguf"}}
    assert "LoRA adapters for the base model don't fit" in card_of(project.survey(), "gguf")
    project.config.write_text(yaml.safe_dump(values | {"quant": {}}))
    project.finish()
    assert "fit only if they fit the file that was refined" in card_of(project.survey(), "gguf")
    losses = project.read("layers/000/gumbel/result.json")["figures"]
    assert losses["gptq_loss"] < 1.3 * losses["file_loss"]
