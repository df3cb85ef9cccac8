"""The ways to spare a GPU's memory, beside what transformers computes. They run on a CPU too."""

import pytest
import torch
from support.families import make_family, stock_load

from gsqflow.models import block_model, eager_attention, large_tables, rounded_blocks
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_eager_attention_in_parts_has_the_same_outputs_and_gradients(family, tmp_path, monkeypatch):
    make_family(tmp_path, family)
    model, tokens = stock_load(tmp_path), torch.randint(200, (2, 37))
    model.set_attn_implementation("eager")

    def results():
        model.zero_grad()
        (logits := model(tokens).logits).square().mean().backward()
        return [logits, *(weight.grad for weight in model.model.layers[0].self_attn.parameters())]

    expected, sizes = results(), []
    eager_attention.bound_eager_attention(model)
    monkeypatch.setattr(eager_attention, "SCORES_AT_ONCE", 2000)
    checkpoint = eager_attention.checkpoint

    def counted(function, queries, *others, **options):
        sizes.append(queries.shape[2])
        return checkpoint(function, queries, *others, **options)

    monkeypatch.setattr(eager_attention, "checkpoint", counted)
    torch.testing.assert_close(results(), expected, atol=1e-5, rtol=1e-4)
    assert sizes and max(sizes) < 37


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4"])
def test_large_tables_give_the_same_logits_without_a_float32_copy(family, tmp_path, monkeypatch):
    make_family(tmp_path, family)
    tokens = torch.randint(200, (2, 9))
    expected = stock_load(tmp_path)(tokens).logits
    monkeypatch.setattr(block_model, "is_large", lambda *_: True)
    monkeypatch.setattr(large_tables, "WEIGHTS_AT_ONCE", 5000)
    model = BlockModel(tmp_path, CPU)
    with model.runnable(0, torch.float32) as whole:
        assert not any(whole.get_input_embeddings().weight.stride())
        torch.testing.assert_close(whole(tokens).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 50), (2, 8, 64)])
def test_a_rounded_weight_is_within_half_a_step_of_its_group(shape):
    weight = torch.randn(shape)
    errors = rounded_blocks.Rounded(weight.clone(), torch.float32, 0).values() - weight
    for error, group in zip(errors.flatten().split(32), weight.flatten().split(32), strict=True):
        assert error.abs().max() <= (group.max() - group.min()) / 30 + 1e-6


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_rounded_copy_is_close_to_the_model_and_leaves_it_as_it_was(family, tmp_path):
    make_family(tmp_path, family)
    tokens, model = torch.randint(200, (2, 9)), BlockModel(tmp_path, CPU)
    expected = stock_load(tmp_path)(tokens).logits
    with (
        model.ends(),
        rounded_blocks.rounded_blocks(model, torch.float32, 0),
        model.runnable(0, torch.float32, are_held=True) as whole,
    ):
        assert 1e-3 < (whole(tokens).logits - expected).norm() / expected.norm() < 0.4
    with model.runnable(0, torch.float32) as whole:
        torch.testing.assert_close(whole(tokens).logits, expected, atol=1e-4, rtol=1e-4)
