"""An adapter beside the weights, against peft's own merge."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.direct import Direct
from support.families import make_family, stock_load
from support.tiny import make_model, read_weights

from gsqflow.device import precision
from gsqflow.errors import GsqflowError
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.lora import merge_adapter

QUICK = {"gumbel": {"steps": 0}, "init": "rtn", "include": "down_proj", "export": "dense"}


def add_adapter(folder, model, **options):
    """Return the merged model."""
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "qwen3",
            {
                "target_modules": ["q_proj", "down_proj", "embed_tokens"],
                "modules_to_save": ["lm_head"],
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"layers.1.mlp.down_proj": 1},
            },
        ),
        ("gemma3", {"target_modules": ["v_proj", "down_proj"], "use_rslora": True}),
    ],
)
def test_a_merged_adapter_gives_what_the_merged_model_gives(family, options, tmp_path):
    folders = [tmp_path / name / "model" for name in ("beside", "merged")]
    for folder in folders:
        make_family(folder, family, torch.float32, shard="1GB")
    add_adapter(folders[0], stock_load(folders[0]), **options).save_pretrained(folders[1])
    ours = Direct.around(tmp_path / "beside", adapter="merge", **QUICK)
    theirs = Direct.around(tmp_path / "merged", **QUICK)
    assert ours.finish().metrics["kl"] == pytest.approx(theirs.finish().metrics["kl"], rel=1e-2)
    exports = (stock_load(each.output / "model-dense").state_dict() for each in (ours, theirs))
    torch.testing.assert_close(*exports)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_merged_weights_are_the_same_when_a_pass_in_bfloat16_reads_them(tmp_path):
    source = make_model(tmp_path / "model", layers=1, dtype=torch.float32)
    merged = add_adapter(source, stock_load(source), target_modules=["q_proj"])
    merge_adapter(model := BlockModel(source, torch.device("cpu")))
    with precision(model.device, torch.bfloat16), model.block(0) as block:
        weight = block.weights["self_attn.q_proj"]
    torch.testing.assert_close(weight, merged.model.layers[0].self_attn.q_proj.weight)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_never_dropped_unasked_nor_merged_wrongly(tmp_path):
    source = make_model(tmp_path / "model", layers=1, tie_word_embeddings=True)
    head, model = read_weights(source)["model.embed_tokens.weight"], stock_load(source)
    add_adapter(source, model, target_modules=["q_proj", "lm_head"])
    project = Direct.around(tmp_path, **QUICK)
    with pytest.raises(GsqflowError, match=r"`adapter: merge` .* `adapter: ignore`"):
        project.survey()
    project.configure(adapter="ignore", **QUICK)
    project.finish()
    assert torch.equal(
        read_weights(project.output / "model-dense")["model.embed_tokens.weight"], head
    )

    project.configure(adapter="merge", **QUICK)
    assert not project.survey().finished
    settings = json.loads((source / "adapter_config.json").read_text())
    for changes, message in [
        ({}, "tied to another matrix"),
        ({"use_dora": True}, "it uses use_dora"),
        ({"init_lora_weights": "pissa"}, "initialized by pissa"),
        ({"peft_type": "IA3"}, "of the type IA3"),
    ]:
        (source / "adapter_config.json").write_text(json.dumps(settings | changes))
        with pytest.raises(GsqflowError, match=message):
            project.finish("preflight")
