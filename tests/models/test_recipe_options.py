"""Grids, starts, phases and budgets, through the real stages."""

import math
import shutil

import pytest
import torch
import yaml
from support.direct import Direct
from support.families import make_family, stock_load
from support.oracles import CODES, dense_weight, nearest, with_packed_layers
from support.tiny import make_model

from gsqflow.commands import inspect, plan, status
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.selection import Selection
from gsqflow.store.output import look_at
from gsqflow.store.overview import overview

PAPER = {"recipe": "paper", "gumbel": {"steps": 200, "hessian_steps": 200, "noise_batch": 2}}


def project_of(folder, layers=2, **changes):
    make_model(folder / "model", layers=layers, dtype=torch.float32)
    return Direct.around(folder, **changes)


@torch.no_grad()
def assert_stock_loads_it(project, run, original):
    tokens = run.tokens().long()[:2]
    expected = with_packed_layers(original, run)(input_ids=tokens).logits
    actual = stock_load(project.output / "model")(input_ids=tokens).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert run.metrics["stock_loader"]["model"]["refusal"] is None


@pytest.mark.parametrize(
    ("family", "bits", "group_size", "least"),
    [
        ("llama", 1, 32, 1),
        ("llama", "ternary", "row", math.log2(3)),
        ("qwen3_moe", 1, "row", 1),
        ("qwen3_moe", "ternary", 32, math.log2(3)),
        ("qwen3", 3, "row", 3),
    ],
)
def test_each_grid_goes_through_every_stage(family, bits, group_size, least, tmp_path):
    original = make_family(tmp_path / "model", family, torch.float32)
    project = Direct.around(tmp_path, quant={"bits": bits, "group_size": group_size})
    run = project.finish()
    assert_stock_loads_it(project, run, original)
    for weight in run.block(1).linears.values():
        assert weight.codes.unique().tolist() == CODES[bits]
        assert weight.scales.shape[1] == (1 if group_size == "row" else weight.codes.shape[1] // 32)
    stored = run.metrics["bits_per_weight"]
    assert stored == plan.gather(project.survey())["bits_per_weight"]
    saved = stored - run.metrics["least_bits_per_weight"]
    assert saved == pytest.approx(max(2, least) - least, abs=0.005)
    (shown,) = inspect.gather(look_at(project.output), Selection(1, "pack"))
    for linear in shown["details"]["linears"].values():
        assert list(map(int, linear["histogram"])) == CODES[bits]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("init", ["rtn", "random"])
def test_other_starts_with_positive_scales(family, init, tmp_path):
    original = make_family(tmp_path / "model", family, torch.float32)
    changes = {"quant": {"scales": "positive"}, "gumbel": {"steps": 2, "scale_rate": 0.9}}
    run = Direct.around(tmp_path, init=init, max_layers=1, **changes).finish("layers/000/pack")
    assert "hessian" not in set(run.jobs()["stage"])
    assert all((weight.scales > 0).all() for weight in run.block(0).linears.values())
    block = original.model.layers[0]
    pairs = [(block.self_attn.o_proj.weight, run.block(0, "gptq").linears["self_attn.o_proj"])]
    if family == "qwen3_moe":
        pairs.append(
            (block.mlp.experts.down_proj, run.block(0, "expert_gptq", 0).linears["down_proj"])
        )
    for weight, start in pairs:
        rounded = nearest(weight.detach() / start.scales.repeat_interleave(32, -1), 2)
        agreeing = (rounded == start.codes).float().mean()
        assert agreeing == (1 if init == "rtn" else pytest.approx(0.25, abs=0.04))


@torch.no_grad()
def test_each_phase_of_the_papers_recipe_lowers_the_loss_that_it_is_defined_by(tmp_path):
    project = project_of(tmp_path, keep_activations="all", validation_steps=150, **PAPER)
    with torch.enable_grad():
        run = project.finish()
    model, tokens = stock_load(tmp_path / "model"), run.tokens().long()
    quantized = stock_load(project.output / "model")(tokens, output_hidden_states=True)
    inputs, block = quantized.hidden_states[1], model.model.layers[1]
    torch.testing.assert_close(run.activations(1), inputs, atol=1e-4, rtol=1e-4)
    with pytest.raises(GsqflowError, match="The streams are quantized"):
        run.activations(1, "original")

    def trace():
        """Return what the block, as it now is, makes of the one stream."""
        seen, names = (
            {},
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj"],
        )
        hooks = [
            block.get_submodule(n).register_forward_hook(
                lambda _, args, output, n=n: seen.update({n: output, f"{n} input": args[0]})
            )
            for n in names
        ]
        rotary = model.model.rotary_emb(inputs, torch.arange(32)[None])
        output = block(inputs, position_embeddings=rotary)
        for hook in hooks:
            hook.remove()
        both = torch.cat([seen[name] for name in names[:2]], -1)
        return {"qk": both, "vo": seen[names[2]], "mlp": output, "down": seen[f"{names[3]} input"]}

    targets = trace()
    for phase, count in (("qk", 2), ("vo", 4), ("mlp", 7)):
        if phase == "mlp":
            fresh = trace()["down"][:16].flatten(0, 1)
            hessian = run.tensors(1, "hessian")["mlp.down_proj.hessian"]
            torch.testing.assert_close(hessian, fresh.T @ fresh / len(fresh), atol=1e-4, rtol=1e-3)
        trained, figures = (
            run.block(1, "gumbel", phase=phase),
            run.record(1, "gumbel", phase=phase).figures,
        )
        assert len(trained.linears) == count
        for name, weight in trained.linears.items():
            block.get_submodule(name).weight.copy_(dense_weight(weight))
        loss = float((trace()[phase] - targets[phase])[16:].square().mean())
        assert figures["gptq_loss"] > figures["trained_loss"] == pytest.approx(loss, rel=1e-3)
        logged = run.held_out_losses(1, phase=phase)
        assert list(logged["step"]) == [150, 200] and logged["hard"][1] == pytest.approx(
            loss, rel=1e-3
        )
    for name, norm in run.block(1).norms.items():
        assert torch.equal(norm, block.get_parameter(name))
    assert len(inspect.gather(look_at(project.output), Selection(1, "gumbel"))) == 3
    status.show(overview(project.survey()))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "deepseek_v3"])
def test_staging_with_two_streams_in_other_families(family, tmp_path):
    original = make_family(tmp_path / "model", family, torch.float32)
    project = Direct.around(tmp_path, phases="staged", quant={"bits": 3})
    run = project.finish()
    assert "layers/001/gumbel-vo" in project.computed
    assert_stock_loads_it(project, run, original)


def test_a_target_is_met_and_its_allocation_can_be_reused(tmp_path):
    changes = {"target_bits": 2.7, "include": ["*", {"layers.1.mlp.down_proj": 4}]}
    project = project_of(tmp_path, **changes)
    run = project.finish()
    assert 2.5 < run.metrics["bits_per_weight"] - 1 <= 2.7  # a float32 scale for 32 weights
    assert_stock_loads_it(project, run, stock_load(tmp_path / "model"))
    table = yaml.safe_load((project.output / "allocation.yaml").read_text())["bits"]
    assert table[1]["mlp.down_proj"] == 4 and run.config.allocated == table
    for layer, groups in table.items():
        packed = run.tensors(layer, "pack")
        for name in "qkv":
            words = packed[f"self_attn.{name}_proj.weight_packed"].shape[1]
            assert words == 2 * groups["self_attn.qkv_proj"]

    exported = project.export()
    shutil.copy(project.output / "allocation.yaml", tmp_path / "mine.yaml")
    project.configure(allocation="mine.yaml", gumbel={"steps": 2}, **changes)
    project.finish()
    assert "allocate" not in project.computed and project.export() == exported


def test_a_target_for_a_mixture_of_experts_loads_in_stock_transformers(tmp_path):
    original = make_family(tmp_path / "model", "qwen3_moe", torch.float32)
    project = Direct.around(tmp_path, target_bits=2.5, gumbel={"steps": 0})
    run = project.finish()
    assert 2 < run.metrics["bits_per_weight"] - 1 <= 2.5
    assert_stock_loads_it(project, run, original)
    project.configure(target_bits=3.5, gumbel={"steps": 0})
    pending = {job.stage for job in project.survey().pending}
    assert "allocate" in pending and "measure" not in pending


@torch.no_grad()
def test_sequential_statistics_are_those_behind_the_gptq_result(tmp_path):
    plain = {"hessian": {"weighted": False}, "gptq": {"column_scales": False}}
    project = project_of(tmp_path, gumbel={"steps": 0}, **plain)
    run = project.finish()
    seen = []
    for folder in (tmp_path / "model", project.output / "model"):
        model, found = stock_load(folder), {}
        block = model.model.layers[1]
        for name in ("mlp.down_proj", "post_attention_layernorm"):
            block.get_submodule(name).register_forward_pre_hook(
                lambda _, args, name=name, found=found: found.update({name: args[0].flatten(0, 1)})
            )
        model(run.tokens().long()[:16])
        seen.append((found["mlp.down_proj"], found["post_attention_layernorm"]))
    (clean, stream), (drifted, behind) = seen
    squares = torch.stack([stream, behind]).square().sum(-1).view(2, 16, -1)
    upper_medians = -(-squares).median(-1, keepdim=True).values
    sizes = (squares / upper_medians).amax(0).clamp_min(1).view(-1, 1)
    expected = {"hessian": drifted, "drift": clean - drifted, "lag": (stream - behind) / sizes}
    tensors = run.tensors(1, "hessian")
    for name, left in expected.items():
        actual = tensors[f"mlp.down_proj.{name}"]
        torch.testing.assert_close(actual, left.T @ drifted / len(left), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "lagging"),
    [
        ("qwen3_5", ["linear_attn.out_proj", "mlp.down_proj"]),
        ("deepseek_v3", ["mlp.down_proj", "self_attn.o_proj"]),
        ("gemma4", []),
        ("granitemoe", ["self_attn.o_proj"]),
    ],
)
def test_only_linears_that_add_to_the_stream_get_its_lag(family, lagging, tmp_path):
    make_family(tmp_path / "model", family)
    tensors = Direct.around(tmp_path).finish("layers/000/hessian").tensors(0, "hessian")
    assert sorted(name[:-4] for name in tensors if name.endswith(".lag")) == lagging
