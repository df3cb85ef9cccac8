"""Experts, patterns and hard inputs, through the real stages."""

import csv
import shutil

import pytest
import torch
from support.direct import Direct
from support.families import make_family
from support.oracles import dense_weight, with_packed_layers
from support.shares import stored_shares
from support.tiny import make_model, read_weights, rewrite

from gsqflow.activations.stream import Stream
from gsqflow.errors import GsqflowError
from gsqflow.methods.gptq.inverse_hessian import DAMPING_STEPS
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.planning.cost.sizes import Sizes

PLAIN_GPTQ = {"row_tiles": 1, "column_scales": False}  # which needs nothing of `fisher`
LAYER = "model.layers.1"


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_a_shard_reads_only_its_own_experts_and_tokens(tmp_path, monkeypatch):
    model = make_family(tmp_path / "model", "qwen3_moe", torch.float32)
    project = Direct.around(tmp_path, experts={"shards": 4}, include="experts", max_layers=1)
    project.finish(until="layers/000/expert_gumbel-001")
    keys, rows = [], []
    read_stored, read_rows = Checkpoint.read_stored, Stream.read_rows
    monkeypatch.setattr(
        Checkpoint, "read_stored", lambda s, k, *a: keys.append(k) or read_stored(s, k, *a)
    )
    monkeypatch.setattr(
        Stream, "read_rows", lambda s, n, r, *a: rows.append(len(r)) or read_rows(s, n, r, *a)
    )
    run = project.finish(until="layers/000/expert_gptq-002")
    assert {key.rsplit(".", 2)[0] for key in keys} == {"model.layers.0.mlp.experts.2"}

    logits = model(run.tokens()[:16].long(), output_router_logits=True).router_logits[0]
    counts = logits.topk(2).indices.flatten().bincount().tolist()
    assert sum(rows) == counts[2]
    assert project.finish().experts()["tokens"].tolist() == counts
    assert [int(row["tokens"]) for row in table(project.output / "experts.csv")] == counts


def test_a_shard_is_judged_on_its_router_weighted_output(tmp_path):
    """The figure is recomputed with transformers' own experts module."""
    model = make_family(tmp_path / "model", "mixtral", torch.float32, num_hidden_layers=1)
    project = Direct.around(
        tmp_path, experts={"shards": 2}, include="experts", gumbel={"steps": 100}
    )
    run, seen = project.finish(), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: seen.append(args))
    with torch.no_grad():
        residual = model(run.tokens().long(), output_hidden_states=True).hidden_states[0]
        inputs, chosen, gates = (each[16 * 32 :] for each in seen[0])
        target = experts(inputs, chosen, gates * (chosen >= 2))
        with_packed_layers(model, run)
        error = experts(inputs, chosen, gates * (chosen >= 2)) - target
    power = residual.square().mean(-1, keepdim=True)
    channels = (residual.square() / power)[:16].mean((0, 1)).sqrt()
    loudness = power[16:].flatten(0, 1) + target.square().mean(-1, keepdim=True)
    figures = run.record(0, "expert_gumbel", 1).figures
    assert figures["kept"] == "trained"
    by_token = (error.square() / loudness / channels).mean(-1)
    expected = by_token * stored_shares(project, 0)["block_output"][16:].flatten()
    assert figures["trained_loss"] == pytest.approx(float(expected.mean()), rel=1e-3)


def test_experts_that_get_no_tokens_are_rounded_and_reported(tmp_path):
    make_family(tmp_path / "model", "kimi_k2", num_hidden_layers=2)
    bias = torch.tensor(5 * [0] + 3 * [-99])
    rewrite(
        tmp_path / "model", lambda t: t[f"{LAYER}.mlp.gate.e_score_correction_bias"].copy_(bias)
    )
    project = Direct.around(tmp_path, experts={"shards": 4})
    run, source = project.finish(), read_weights(tmp_path / "model")
    assert [tokens > 0 for tokens in run.experts()["tokens"]] == 5 * [True] + 3 * [False]
    assert (
        "got no tokens, and are rounded to nearest: 6, 7."
        in run.record(1, "expert_gptq", 3).warnings[0]
    )
    for expert in (5, 7):
        name = f"mlp.experts.{expert}.down_proj"
        weight = run.block(1).linears[name]
        values = source[f"{LAYER}.{name}.weight"].float() / weight.scales.float()
        nearest = values.round().clamp(-2, 1)
        assert torch.equal((weight.codes - values).abs(), (nearest - values).abs())  # ties apart
    assert run.metrics["stock_loader"]["model"]["refusal"] is None


def test_holding_fewer_experts_at_once_changes_nothing_but_rounding(tmp_path, monkeypatch):
    streams = []
    for name, weights in (("all", 10**9), ("one", 1)):
        monkeypatch.setattr("gsqflow.models.experts.routed.SLICE_WEIGHTS", weights)
        make_family(tmp_path / name / "model", "granitemoe", torch.float32)
        project = Direct.around(tmp_path / name, keep_activations="all")
        run = project.finish(until="layers/000/propagate")
        streams.append([run.activations(1, stream) for stream in ("original", "quantized")])
    torch.testing.assert_close(*streams)


def test_a_deleted_shard_is_recomputed_alone_and_to_the_same_bytes(tmp_path):
    make_family(tmp_path / "model", "qwen3_moe")
    project = Direct.around(tmp_path, experts={"shards": 2})
    project.finish()
    before = project.export()
    for folder in ("activations", "layers/000/expert_gumbel-001"):
        shutil.rmtree(project.output / folder)
    project.finish()
    assert project.computed == {"capture", "layers/000/route", "layers/000/expert_gumbel-001"}
    assert project.export() == before


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {"include": "mlp"}, lambda key: 2 * (".mlp." in key)),
        ("deepseek_v3", {"include": "experts"}, lambda key: 2 * (".experts." in key)),
        (
            "llama",
            {"exclude": f"{LAYER}.mlp.down_proj.weight"},
            lambda key: 2 * (key != f"{LAYER}.mlp.down_proj"),
        ),
        (
            "qwen3_moe",
            {"include": {"*": 3, "experts": 2, "re:[kv]_proj$": 4}},
            lambda key: 2 if "experts" in key else 4 if key[-6] in "kv" else 3,
        ),
    ],
)
def test_patterns_choose_the_linears_and_their_bits(family, changes, expected, tmp_path):
    make_family(tmp_path / "model", family)
    project = Direct.around(tmp_path, **changes)
    run = project.finish()
    source, export = read_weights(tmp_path / "model"), read_weights(project.output / "model")
    for key, weight in source.items():
        stem = key.removesuffix(".weight")
        bits = expected(stem) if "_proj" in key else 0
        if bits:
            assert 32 * export[f"{stem}.weight_packed"].shape[1] == bits * weight.shape[1], key
        elif weight.ndim > 1:
            assert torch.equal(export[key], weight), key
    assert Sizes(project.survey().plan).bits_per_weight == pytest.approx(
        run.metrics["bits_per_weight"]
    )


def test_the_quantized_stream_passes_through_a_skipped_layer(tmp_path):
    model = make_family(tmp_path / "model", "llama", torch.float32, num_hidden_layers=3)
    run = Direct.around(tmp_path, exclude="layers.1", keep_activations="all").finish()
    assert run.layers()["layer"].tolist() == [0, 2]
    expected = with_packed_layers(model, run)(run.tokens().long(), output_hidden_states=True)
    torch.testing.assert_close(run.activations(2), expected.hidden_states[2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dead_inputs_and_vanishing_weights_give_a_finite_model_and_a_record(dtype, tmp_path):
    def change(tensors):
        tensors[f"{LAYER}.mlp.up_proj.weight"].zero_()  # so down_proj's Hessian is zero
        tensors[f"{LAYER}.self_attn.q_proj.weight"].mul_(1e-6)

    rewrite(make_model(tmp_path / "model", layers=2, dtype=dtype), change)
    run = Direct.around(tmp_path).finish()
    record = run.record(1, "gptq")
    assert record.warnings == ["The Hessian of mlp.down_proj is singular, and was not used."]
    assert record.figures["damping"]["mlp.down_proj"] is None
    for weight in run.block(1).linears.values():
        assert dense_weight(weight).isfinite().all() and weight.scales.ne(0).all()
    assert run.metrics["kl"] < 1


def test_a_hessian_that_needs_more_damping_is_recorded(tmp_path):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path, gptq={"damping": 3e-8}, hessian={"sequences": 1})
    record = project.finish().record(0, "gptq")
    damping = record.figures["damping"]["mlp.down_proj"]
    assert damping in [3e-8 * step for step in DAMPING_STEPS[1:]]
    assert (
        f"The Hessian of mlp.down_proj is singular, and was damped by {damping:g}."
        in record.warnings
    )


@pytest.mark.parametrize(
    ("family", "key", "message"),
    [
        (
            "mixtral",
            f"{LAYER}.block_sparse_moe.experts.2.w2.weight",
            "Layer 1's down_proj of expert 2",
        ),
        (
            "granitemoe",
            f"{LAYER}.block_sparse_moe.input_linear.weight",
            "Layer 1's gate_up_proj of expert 0",
        ),
    ],
)
def test_a_bad_or_missing_expert_is_named(family, key, message, tmp_path):
    make_family(tmp_path / "model", family)
    rewrite(tmp_path / "model", lambda tensors: tensors[key].view(-1)[3].fill_(torch.inf))
    with pytest.raises(GsqflowError, match=f"{message} holds NaN or infinite"):
        Direct.around(tmp_path).finish(until="preflight")
    rewrite(tmp_path / "model", lambda tensors: tensors.pop(key))
    with pytest.raises(GsqflowError, match=r"lack model\.layers\.1\..*experts\."):
        Direct.around(tmp_path).finish(until="preflight")


def test_an_overflow_stops_the_stage_that_met_it_and_earlier_layers_are_kept(tmp_path, monkeypatch):
    def change(tensors):
        for name in ("gate_proj", "up_proj"):
            tensors[f"{LAYER}.mlp.{name}.weight"].mul_(1e20)

    rewrite(make_model(tmp_path / "model", layers=2), change)
    project = Direct.around(tmp_path)
    with pytest.raises(GsqflowError, match="Layer 1's output overflows"):
        project.finish()
    # As if only some rare text overflowed, which the first check doesn't meet.
    monkeypatch.setattr("gsqflow.models.preflight.check_replay", lambda _: 0.0)
    with pytest.raises(GsqflowError, match="Layer 1's output overflows"):
        project.finish()
    assert project.survey().pending[0].name == "fisher"
    for sequential, tensor in ((True, "mlp.down_proj.hessian"), (False, "original output")):
        hessian = {"sequential": sequential, "weighted": False}
        project.configure(gumbel={"steps": 2, "loss": "plain"}, hessian=hessian, gptq=PLAIN_GPTQ)
        with pytest.raises(GsqflowError, match=f"Layer 1's {tensor} holds NaN or infinite"):
            project.finish()
        assert project.survey().pending[0].name == "layers/001/hessian"


def test_activations_beyond_float16s_range_do_no_harm(tmp_path):
    def change(tensors):
        for name in ("up_proj", "down_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"].mul_(1e3)

    rewrite(make_model(tmp_path / "model", layers=2, dtype=torch.float16), change)
    run = Direct.around(tmp_path, keep_activations="all").finish()
    assert run.activations(1).abs().max() > torch.finfo(torch.float16).max
    assert run.metrics["kl"] < 1


@pytest.mark.parametrize("steps", [1, 3])
def test_very_short_training_is_never_worse_than_its_start(steps, tmp_path):
    make_family(tmp_path / "model", "qwen3_moe")
    gumbel = {"steps": steps, "scale_rate": 0.3}
    run = Direct.around(tmp_path, gumbel=gumbel, experts={"shards": 2}, max_layers=1).finish()
    for stage, shard in (("", None), ("expert_", 0), ("expert_", 1)):
        figures = run.record(0, f"{stage}gumbel", shard).figures
        assert figures["trained_loss"] > figures["gptq_loss"] and figures["kept"] == "gptq"
        start, kept = (run.block(0, stage + name, shard).tensors() for name in ("gptq", "gumbel"))
        torch.testing.assert_close(kept, start, rtol=0, atol=0)


def test_the_replay_is_not_repeated_for_the_same_model(tmp_path, monkeypatch):
    make_model(tmp_path / "model")
    Direct.around(tmp_path, max_layers=1).finish(until="preflight")
    monkeypatch.setattr("gsqflow.models.preflight.check_replay", lambda _: pytest.fail("repeated"))
    project = Direct.around(tmp_path, max_layers=2)
    project.finish(until="preflight")
    assert project.computed == {"preflight"}
    make_model(tmp_path / "model", layers=4)
    with pytest.raises(pytest.fail.Exception):
        project.finish(until="preflight")


@pytest.mark.parametrize(("weighted", "stage"), [(True, "fisher"), (False, "expert_gptq")])
def test_an_expert_that_the_first_check_leaves_out_is_named(weighted, stage, tmp_path, monkeypatch):
    monkeypatch.setattr("gsqflow.models.experts.routed.SLICE_WEIGHTS", 1)
    make_family(tmp_path / "model", "qwen3_moe")
    rewrite(
        tmp_path / "model",
        lambda t: t["model.layers.0.mlp.experts.3.up_proj.weight"].fill_(torch.nan),
    )
    untrained = {"gptq": PLAIN_GPTQ, "gumbel": {"steps": 0}}
    project = Direct.around(tmp_path, hessian={"weighted": weighted}, **untrained)
    with pytest.raises(GsqflowError, match="Layer 0's gate_up_proj of expert 3 holds NaN"):
        project.finish()
    assert project.survey().pending[0].stage == stage
