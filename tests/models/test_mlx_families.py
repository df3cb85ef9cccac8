"""A tiny model of each family, exported for MLX and run in stock mlx-lm."""

import pytest
import torch
from support.direct import Direct
from support.families import FAMILIES, SLIDING, make_family, stock_load
from support.mlx import mlx_logits

from gsqflow.evaluation import mlx_check
from gsqflow.export import mlx_families
from gsqflow.models.projection import LISTED

pytestmark = pytest.mark.long
MOST_KL = 1e-5
GRANITE_4 = {"shared_intermediate_size": 96, "num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE_4 |= {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
HYBRID = {"num_local_experts": 4, "num_experts_per_tok": 2, "layer_types": ["mamba", "attention"]}
HYBRID |= {"mamba_n_heads": 4, "mamba_d_state": 32, "mamba_chunk_size": 8}
OTHERS = {
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    "granite": ("granite", {"residual_multiplier": 0.5, "embedding_multiplier": 3.0}),
    "gemma3_text": ("gemma3_text", SLIDING),
    "granite 4": ("granitemoehybrid", GRANITE_4),
    "granite 4 hybrid": ("granitemoehybrid", GRANITE_4 | HYBRID),
}
# mlx-lm has these as all real models of the family do, whatever config.json says.
AS_PUBLISHED = {
    "qwen3": {"use_sliding_window": False, "layer_types": None},
    "gpt_oss": {"swiglu_limit": 7.0},
    "llama4": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "num_experts_per_tok": 1},
    "gpt_neox": {"intermediate_size": 256, "hidden_act": "gelu_fast"},
}
MODELS = {name: (name, AS_PUBLISHED.get(name, {})) for name in FAMILIES} | OTHERS


def exported(folder, name, **changes):
    family, settings = MODELS[name]
    make_family(folder / "model", family, torch.float32, **settings)
    usual = {"export": ["mlx", "dense"], "data": {"sequences": 4}, "gumbel": {"steps": 0}}
    project = Direct.around(folder, **usual | {"quant": {"bits": 4}} | changes)
    return project, project.finish()


def kl_from_the_dense_export(project):
    """Stock transformers reads that one, so neither side goes through our code."""
    tokens = torch.randint(1, 250, (2, 24))
    with torch.no_grad():
        ours = stock_load(project.output / "model-dense")(tokens).logits.log_softmax(-1)
    theirs = mlx_logits(project.output / "model-mlx", tokens).log_softmax(-1)
    return (ours.exp() * (ours - theirs)).sum(-1).median()


@pytest.fixture(autouse=True)
def _no_check(monkeypatch):
    """The run's own check takes a new process, and test_mlx.py tests it."""
    monkeypatch.setattr(mlx_check, "PACKAGE", "no_such_package")


@pytest.mark.parametrize("name", MODELS)
def test_mlx_lm_computes_what_was_scored(tmp_path, name):
    project, run = exported(tmp_path, name)
    assert kl_from_the_dense_export(project) < MOST_KL
    scores = run.metrics["exports"]
    assert scores["mlx"]["kl"] == pytest.approx(scores["dense"]["kl"], rel=1e-3)
    assert run.metrics["bits_per_weight"] < 8


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "nemotron_h", "gpt2", "granite 4"])
def test_layers_that_stay_unquantized_are_laid_out_for_mlx_too(tmp_path, name):
    project, _ = exported(tmp_path, name, max_layers=1, head="bf16", embedding="bf16")
    assert kl_from_the_dense_export(project) < MOST_KL


def test_every_family_that_is_exported_is_tested():
    tested = {FAMILIES.get(family, [family])[0] for family, _ in MODELS.values()} | {"kimi_k2"}
    assert tested == mlx_families.FAMILIES.keys() >= set(LISTED)
