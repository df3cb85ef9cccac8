"""The whole pipeline on a tiny model of each family."""

import pytest
import torch
from support.direct import Direct
from support.families import FAMILIES, make_family, stock_load
from support.oracles import with_packed_layers
from torch import nn

import gsqflow
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.models.shape import read_shape
from gsqflow.models.sources.checkpoint import CPU, Checkpoint
from gsqflow.planning.notices import stock_loader_problem

MISREAD = ("granitemoe", "gemma4_moe", "gpt_oss", "gpt2")
LONG = ("llama4", "nemotron_h", "nemotron_h_latent", "gpt_neox")
DENSE_LINEARS = {
    *("router.proj", "mlp.shared_expert_gate", "feed_forward.router"),
    *("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
}


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.long] * (each in LONG)) for each in FAMILIES]
)
def test_the_export_is_the_model_with_the_dequantized_weights(family, tmp_path):
    original = make_family(tmp_path / "model", family, torch.float32)
    sparse = read_shape(tmp_path / "model").experts
    project = Direct.around(
        tmp_path,
        export=["hf", "dense"],
        quant={"bits": 3},
        experts={"shards": 3 if sparse else None},
        keep_activations="all",
        eval={"samples": True, "prompts": "a"},
    )
    run = project.finish()
    tokens, last = run.tokens().long(), run.metrics["layers"] - 1
    with torch.no_grad():
        before = original(input_ids=tokens, output_hidden_states=True)
        after = with_packed_layers(original, run)(input_ids=tokens, output_hidden_states=True)
        assert (after.logits - before.logits).abs().max() > 0.01

        loaded = [gsqflow.load(project.output), stock_load(project.output / "model-dense")]
        if family not in MISREAD:
            loaded.append(stock_load(project.output / "model"))
        for model in loaded:
            torch.testing.assert_close(
                model(input_ids=tokens).logits, after.logits, atol=1e-4, rtol=1e-4
            )

    for stream, outputs in (("original", before), ("quantized", after)):
        expected = outputs.hidden_states[last]
        torch.testing.assert_close(run.activations(last, stream), expected, atol=1e-3, rtol=1e-3)
    assert "left_out" not in project.read("evaluate/samples.json")
    stock = run.metrics["stock_loader"]
    assert stock["model-dense"] == {
        "problem": None,
        "refusal": None,
        "layers": list(range(last + 1)),
    }
    predicted = stock_loader_problem(project.survey().plan)
    assert bool(stock["model"]["refusal"]) == bool(predicted) == (family in MISREAD)
    assert stock["model"]["problem"] is None
    if family in MISREAD:
        with pytest.raises(ValueError, match=r"Use gsqflow\.load"):
            stock_load(project.output / "model")

    source, dense = (
        Checkpoint.of_model(f) for f in (tmp_path / "model", project.output / "model-dense")
    )
    assert {key: (each.dtype, each.shape) for key, each in dense.stored.items()} == {
        key: (each.dtype, each.shape) for key, each in source.stored.items()
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_planning_projects_the_real_matrices(family, tmp_path):
    make_family(tmp_path, family)
    shape, model = read_shape(tmp_path), BlockModel(tmp_path, CPU)
    for layer, block in enumerate(model.blocks):
        real = {name: tuple(each.weight.shape) for name, each in find_linears(block).items()}
        assert shape.linears(layer) == real
        experts, planned = model.experts(layer), shape.experts_of(layer)
        assert bool(experts) == bool(planned)
        if experts:
            linears = experts.read_linears(range(planned.count - 1, planned.count))
            assert {n.rpartition(".")[2]: w.shape for n, w in linears.items()} == (
                shape.expert_linears
            )
        routers = {
            name for name, each in block.named_modules() if isinstance(each, nn.Linear)
        } - set(real)
        assert routers <= DENSE_LINEARS
    assert shape.tied == model.is_tied
