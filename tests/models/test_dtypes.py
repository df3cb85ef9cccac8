"""Tensors of other types than config.json states, and the types that a GGUF file gets."""

import pytest
import torch
from support.families import edit_config, stock_load
from support.gguf_files import around, model_from, types_of
from support.llama_cpp import make_wide_model
from support.oracles import with_packed_layers
from support.tiny import rewrite

import gsqflow
from gsqflow.errors import GsqflowError

NARROW = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
QUICK = {"init": "rtn", "gumbel": {"steps": 0}}
UP = "model.layers.0.mlp.up_proj.weight"


def with_float32_mlp(tensors):
    tensors |= {key: 1.001 * each.float() for key, each in tensors.items() if ".mlp." in key}


@pytest.mark.parametrize(
    ("stored", "stated", "change"),
    [
        (torch.float32, "bfloat16", dict),
        (torch.float32, "float32", dict),
        (torch.bfloat16, "float16", dict),
        (torch.float16, "float32", dict),
        (torch.bfloat16, "bfloat16", with_float32_mlp),
    ],
)
def test_every_export_holds_the_weights_whatever_the_config_says(tmp_path, stored, stated, change):
    make_wide_model(source := tmp_path / "model", layers=1, dtype=stored, **NARROW)
    rewrite(source, change)
    edit_config(source, lambda values: values.update(dtype=stated))
    project = around(tmp_path, **QUICK, quant={"bits": 4}, export=["hf", "gguf", "dense"])
    run, folder = project.finish(until="export"), project.output / "export"
    assert not project.read("export/result.json")["warnings"]

    expected = with_packed_layers(stock_load(source), run).state_dict()
    for model, rounding in [
        (gsqflow.load(folder / "model", dtype="float32"), 0),
        (model_from(folder / "model.gguf", source), 2**-11),
        (stock_load(folder / "model-dense"), 2**-8),
    ]:
        torch.testing.assert_close(model.state_dict(), expected, rtol=rounding, atol=2**-24)
    assert stock_load(folder / "model", "auto")(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("factor", "remedy"),
    [(1e-5, {"quant": {"scale_type": "float16"}}), (1e6, {"exclude": "up_proj"})],
)
def test_scales_that_gguf_cannot_hold_are_refused_before_the_first_layer(tmp_path, factor, remedy):
    make_wide_model(tmp_path / "model", layers=1, **NARROW)

    def rescale(tensors):
        tensors[UP] *= factor
        tensors[UP.replace("up_proj", "down_proj")] /= max(1, factor / 1000)

    rewrite(tmp_path / "model", rescale)
    with pytest.raises(GsqflowError, match=r"up_proj is .* can't hold its scales"):
        around(tmp_path, **QUICK, export="gguf").finish(until="preflight")
    around(tmp_path, **QUICK, export="hf").finish(until="preflight")
    around(tmp_path, **QUICK, **remedy, export="gguf").finish(until="preflight")


@pytest.mark.parametrize(
    ("quant", "usual", "smallest"),
    [
        ({"bits": 1, "group_size": 128}, "q4_0", "q1_0"),
        ({"bits": "ternary", "group_size": "row"}, "q2_k", "tq1_0"),
        ({"bits": 2, "group_size": 64}, "q4_0", "q2_0"),
    ],
)
def test_types_that_engines_lack_are_written_only_if_asked_for(tmp_path, quant, usual, smallest):
    make_wide_model(tmp_path / "model", layers=1)
    config = QUICK | {"quant": quant, "export": "gguf", "include": "k_proj"}
    (project := around(tmp_path, **config)).finish(until="export")
    assert types_of(project.output / "export/model.gguf")["blk.0.attn_k"] == usual
    (project := around(tmp_path, **config, gguf={"avoid": []})).finish(until="export")
    assert project.read("export/result.json")["figures"]["gguf"]["types"] == {smallest: 1}
    assert project.computed == {"export"}
