"""Whole-model distillation, against stock transformers' models and torch's own optimizer."""

import json
import math
import shutil

import pytest
import torch
from support.direct import Direct
from support.families import make_family, stock_load
from support.gguf_files import around, assert_it_holds_and_runs_our_weights, file_kl
from support.llama_cpp import make_wide_model
from support.moments import EVERY_STEP
from support.oracles import with_packed_layers
from support.profiles import change_cpu_profile
from support.project import LEFT_OUT, NO_QUANT
from support.stopping import killed_after
from support.tiny import make_jsonl, make_model
from transformers import optimization

from gsqflow.commands import inspect, plan
from gsqflow.config.distill import Distill
from gsqflow.errors import GsqflowError
from gsqflow.formats.lookup import gguf_format
from gsqflow.methods.distill.rate import choose_rate
from gsqflow.methods.distill.weights import offset_codes
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.planning.graph.selection import Selection
from gsqflow.process_group import ProcessGroup
from gsqflow.store.output import look_at
from gsqflow.training.adam import Adam
from gsqflow.training.state import Part, TrainState
from gsqflow.training.whole_model import lr_fraction

ALL_LOSSES = {"kl": 1.0, "hidden": 0.3, "next_token": 0.5}
UNTRAINED = {"gumbel": {"steps": 0}, "hessian": {"sequential": False}}


def outputs_of(model, tokens):
    layers = []
    hooks = [
        block.register_forward_hook(lambda _, __, output: layers.append(output))
        for block in model.get_decoder().layers
    ]
    result = model(input_ids=tokens, labels=tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return result, layers


def true_loss(student, teacher, tokens, kl=1.0, hidden=0.0, next_token=0.0):
    ours, our_layers = outputs_of(student, tokens)
    with torch.no_grad():
        theirs, their_layers = outputs_of(teacher, tokens)
    pair = (torch.distributions.Categorical(logits=each.logits) for each in (theirs, ours))
    errors = sum((a - b).square().mean() for a, b in zip(our_layers, their_layers, strict=True))
    return (
        kl * torch.distributions.kl_divergence(*pair).mean()
        + hidden * errors
        + next_token * ours.loss
    )


@pytest.mark.parametrize(
    ("family", "changes", "losses"),
    [
        ("llama", {"teacher": "cached"}, ALL_LOSSES),
        ("qwen3_moe", {"train": "codes", "code_rate": 0.3}, {}),
        ("gemma4", {"activation_checkpointing": False}, {}),
        ("deepseek_v3", {}, {"kl": 0.0, "next_token": 1.0}),
    ],
)
def test_the_export_has_the_least_held_out_loss(family, changes, losses, tmp_path, monkeypatch):
    change_cpu_profile(monkeypatch, distilled_logits=257 * 50)
    original = make_family(tmp_path / "model", family, torch.float32)
    distill = {"steps": 8, "batch": 4, "validation_steps": 3, "losses": losses} | changes
    # So few tokens can't tell which of GPTQ's codes to change.
    init = "random" if "train" in changes else "gptq"
    project = Direct.around(tmp_path, distill=distill, init=init, **UNTRAINED)
    assert plan.gather(project.survey())["disk_bytes"] > 0
    run = project.finish()
    checks, held_out = run.distillation().dropna(subset="held_out"), run.tokens().long()[16:]
    assert list(checks["step"]) == [0, 3, 6, 8]
    packed = with_packed_layers(stock_load(tmp_path / "model"), run)
    with torch.no_grad():
        before, after = (
            float(true_loss(model, original, held_out, **losses))
            for model in (packed, stock_load(project.output / "model"))
        )
    assert before == pytest.approx(checks["held_out"][0], rel=1e-4)
    assert before > after == pytest.approx(checks["held_out"].min(), rel=1e-4)
    flipped = run.block(1, "distill").flipped_share(run.block(1))
    assert (flipped > 0) == ("train" in changes)
    inspect.show(
        json.loads(json.dumps(inspect.gather(look_at(project.output), Selection(stage="distill"))))
    )


def test_a_file_of_a_target_size_is_distilled_behind_its_quantized_tables(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    formats = {0: {"mlp.up_proj": "iq2_xs", "mlp.gate_proj": "q2_k", "self_attn.v_proj": "iq4_xs"}}
    changes = NO_QUANT | UNTRAINED | {"target_size": "200kB", "formats": formats, "init": "random"}
    project, path = around(tmp_path, **changes), tmp_path / "packed.gguf"
    held_out = project.finish("export").tokens()[8:]
    shutil.copy(project.output / "model.gguf", path)
    distill = {"steps": 6, "batch": 4, "train": "codes", "code_rate": 0.4}
    around(tmp_path, **changes, distill=distill, **EVERY_STEP)
    run, distilled = project.finish(), project.output / "model.gguf"
    assert project.computed <= {"distill", "export", "evaluate"}
    assert distilled.stat().st_size == path.stat().st_size
    assert_it_holds_and_runs_our_weights(project, run)
    figures = project.read("distill/result.json")["figures"]
    before, after = (file_kl(each, tmp_path / "model", held_out) for each in (path, distilled))
    assert [figures["packed_loss"], figures["distilled_loss"]] == pytest.approx(
        [before, after], rel=1e-3
    )
    assert after < before
    blocks = run.block(0, "distill"), run.block(0)
    assert all(blocks[0].flipped_share(blocks[1], [name]) > 0 for name in formats[0])
    assert not torch.equal(*(each.linears["mlp.gate_proj"].min_scales for each in blocks))

    expected = distilled.read_bytes()
    shutil.rmtree(project.output / "distill")
    with killed_after("distill", 4):
        project.finish()
    project.finish("export")
    assert "distill" in project.computed and distilled.read_bytes() == expected


@pytest.mark.long
def test_a_refined_file_is_distilled_with_what_it_keeps(tmp_path):
    make_wide_model(tmp_path / "model", layers=2)
    poor = {"quant": {"bits": LEFT_OUT, "format": "q2_k"}, "head": "q4_0", "init": "rtn"}
    project = around(tmp_path, **UNTRAINED, **poor)
    project.finish("export")
    shutil.copy(project.output / "model.gguf", tmp_path / "start.gguf")
    changes = {"init": {"gguf": "start.gguf"}, "start_layer": 1, "exclude": "k_proj"}
    project.configure(
        **NO_QUANT,
        **UNTRAINED,
        **changes,
        distill={"steps": 8, "batch": 16},
        data={"sequences": 48},
    )
    run = project.finish()
    kl = file_kl(project.output / "model.gguf", tmp_path / "model", run.tokens()[48:])
    distilled, compared = (
        project.read(f"{n}/result.json")["figures"] for n in ("distill", "compare")
    )
    assert distilled["kept"] == "distilled" and compared["kept"] == "refined"
    assert [distilled["distilled_loss"], compared["refined_kl"]] == pytest.approx(
        [kl, kl], rel=1e-3
    )


@pytest.mark.parametrize("name", ["q3_k", "iq4_xs", "iq2_xxs", "iq3_s"])
def test_an_offset_moves_a_code_to_the_nearest_that_its_type_has(name):
    grid = gguf_format(name).grid
    packed = grid.nearest(grid.draw(torch.Size([8, 64]), torch.Generator().manual_seed(0)))
    offsets = torch.empty(8, 64).uniform_(-0.4, 0.4)
    offsets[:4, ::4] += 2 * torch.randn(4, 16).sign()
    codes = offset_codes(packed.to(torch.int8), offsets.requires_grad_(), grid)
    assert torch.equal(codes[:4], grid.nearest(packed + grid.spacing * offsets.detach())[:4])
    assert not torch.equal(codes[:4], packed[:4]) and torch.equal(codes[4:], packed[4:])
    codes.sum().backward()
    assert offsets.grad.unique().tolist() == [pytest.approx(grid.spacing)]


@pytest.mark.parametrize(("saving", "resuming"), [(1, 3), (3, 2), (4, 1), (2, 2)])
def test_parts_that_any_number_of_processes_saved_restore_under_any_other(saving, resuming):
    def states(size, whole):
        for group in (ProcessGroup(rank, size) for rank in range(size)):
            share = group.share(len(whole))
            parts = {"a": Part(whole[share.start : share.stop], share.start)}
            yield TrainState({}, 1, torch.zeros(0), CPU, group, parts)

    expected, restored = torch.randn(5), torch.zeros(5)
    before = list(states(saving, expected))
    files = [own for each in before if (own := each.own_parts())]
    assert ("a" in before[0].gather()) == (saving == 1) == (not files)
    for state in states(resuming, restored):
        state.restore(before[0].gather(), files)
    assert torch.equal(restored, expected)


def test_a_later_step_leaves_a_gathered_count_of_steps_alone():
    """A GPU's state is saved while training goes on, and Adam counts on the host."""
    weight = torch.zeros(2, requires_grad=True)
    adam = Adam([(0.1, {"weight": weight})])
    saved = TrainState(adam.tensors(), 1, torch.zeros(0), CPU, ProcessGroup()).gather()
    weight.sum().backward()
    adam.step(1.0, None)
    assert (saved["weight.step"], adam.tensors()["weight.step"]) == (0, 1)


def test_steps_are_those_of_adam_on_a_stock_model(tmp_path):
    make_model(tmp_path / "model", layers=2, dtype=torch.float32)
    distill = {"steps": 3, "batch": 16, "micro_batch": 5, "losses": ALL_LOSSES, "clip": 0.01}
    distill |= {"warmup": 0, "decay": "constant", "rate": 2e-3}
    run = Direct.around(tmp_path, distill=distill, start_layer=1, **UNTRAINED).finish("distill")
    teacher, student = stock_load(tmp_path / "model"), stock_load(tmp_path / "model")
    block, packed = student.model.layers[1], run.block(1)
    starts = packed.norms | {f"{n}.weight": each.scales for n, each in packed.linears.items()}
    gains = {name: torch.zeros_like(start, requires_grad=True) for name, start in starts.items()}
    adam, losses = torch.optim.Adam(gains.values(), 2e-3, (0.9, 0.99), 1e-12), []
    for _ in range(3):
        for name, start in starts.items():
            module, value = block.get_submodule(name[:-7]), start * (1 + gains[name])
            del module.weight
            weight = packed.linears.get(name[:-7])
            module.weight = weight.codes * value.repeat_interleave(32, 1) if weight else value
        adam.zero_grad()
        losses.append(true_loss(student, teacher, run.tokens().long()[:16], **ALL_LOSSES))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(gains.values(), 0.01)
        adam.step()
    assert list(run.distillation()["loss"][1:]) == pytest.approx(
        [x.item() for x in losses], rel=1e-5
    )
    expected = starts["mlp.up_proj.weight"] * (1 + gains["mlp.up_proj.weight"])
    torch.testing.assert_close(
        run.block(1, "distill").linears["mlp.up_proj"].scales, expected, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    ("losses", "chosen"),
    [
        ({8: 0.7, 4: 0.8}, 8),
        ({8: 0.9, 4: 0.7, 2: 0.8}, 4),
        ({8: 9.0, 4: 9.5, 2: 0.9, 1: 0.95}, 2),  # of two ruined models, either may be the better
        ({8: math.nan, 4: math.inf, 2: 1.2}, 1),
    ],
)
def test_rates_are_tried_once_each_until_a_lower_one_is_no_better(losses, chosen):
    untried = dict(losses)
    assert choose_rate((8, 4, 2, 1), untried.pop, start=1.0) == chosen
    assert not untried


def test_trials_pass_over_ruinous_rates_and_leave_no_trace(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("gsqflow.methods.distill.trainer.TRIAL_RATES", (1e30, 50.0, 2e-3))
    make_model(tmp_path / "model", layers=1)
    distill = {"steps": 10, "batch": 4, "train": "codes"}
    project = Direct.around(tmp_path, distill=distill, **UNTRAINED, **EVERY_STEP)
    with killed_after("distill", 2):
        project.finish()
    with caplog.at_level("INFO", "gsqflow"):
        caplog.clear()
        curve = project.finish("export").distillation()
    assert "Resuming after step 2" in caplog.text and "trial steps" not in caplog.text
    figures, tried = project.read("distill/result.json")["figures"], project.export()
    assert (figures["rate"], figures["kept"]) == (2e-3, "distilled")

    project.configure(distill=distill | {"rate": 2e-3}, **UNTRAINED)
    assert project.finish("export").distillation().equals(curve)
    assert "distill" in project.computed and project.export() == tried


def test_a_kill_changes_no_byte_and_a_bad_rate_keeps_the_packed_layers(
    tmp_path, caplog, monkeypatch
):
    make_model(tmp_path / "model", layers=2)
    project = Direct.around(tmp_path, **UNTRAINED)
    project.finish("export")
    plain = project.export()
    distill = {"steps": 7, "batch": 3, "train": "codes", "validation_steps": 2, "decay": "wsd"}
    project.configure(distill=distill, **UNTRAINED, **EVERY_STEP)
    curve = project.finish("export").distillation()
    assert project.computed == {"distill", "export"} and (expected := project.export()) != plain
    shutil.rmtree(project.output / "distill")
    with killed_after("distill", 4):
        project.finish()
    with caplog.at_level("INFO", "gsqflow"):
        assert project.finish("export").distillation().equals(curve)
    assert "Resuming after step 4" in caplog.text and project.export() == expected

    project.configure(distill={"steps": 2, "rate": 50}, **UNTRAINED)
    project.finish("export")
    assert project.read("distill/result.json")["figures"]["kept"] == "packed"
    assert project.export() == plain

    # No rate that a config allows overflows so small a model.
    monkeypatch.setattr("gsqflow.training.whole_model.lr_fraction", lambda *_: 1e21)
    project.configure(distill={"steps": 9, "rate": 1e9, "validation_steps": 3}, **UNTRAINED)
    assert project.finish("export").distillation()["step"].max() == 3
    record = project.read("distill/result.json")
    assert record["figures"]["kept"] == "packed" and "diverged by step 3" in record["warnings"][0]
    assert project.export() == plain


def test_the_held_out_loss_covers_its_own_sources_too(tmp_path):
    make_model(tmp_path / "model", layers=1, dtype=torch.float32)
    for seed, name in enumerate(("a.jsonl", "b.jsonl"), 5):
        make_jsonl(tmp_path / name, seed=seed)
    distill = {"steps": 3, "batch": 4, "data": {"source": ["a.jsonl", "b.jsonl"]}}
    run = Direct.around(tmp_path, distill=distill, **UNTRAINED).finish("distill")
    windows = run.tokens("distillation").long()
    assert len(windows) == len(windows.unique(dim=0)) == 12 + 4 + 4
    packed = with_packed_layers(stock_load(tmp_path / "model"), run)
    with torch.no_grad():
        expected = float(true_loss(packed, stock_load(tmp_path / "model"), windows[12:]))
    assert run.distillation()["held_out"][0] == pytest.approx(expected, rel=1e-4)


def test_its_own_text_is_streamed_without_what_is_held_out_or_scored(tmp_path):
    make_model(tmp_path / "model", layers=1)
    lines = make_jsonl(tmp_path / "more.jsonl", seed=5).read_text()
    distill = {"steps": 30, "batch": 5, "data": {"source": "both.jsonl"}}
    project = Direct.around(tmp_path, distill=distill, **UNTRAINED)
    scored = json.dumps({"text": (tmp_path / "evaluation.txt").read_text()})
    (tmp_path / "both.jsonl").write_text(
        f"{scored}\n{(tmp_path / 'calibration.jsonl').read_text()}{lines}"
    )
    run = project.finish("tokens/distillation")
    windows, held_out = run.tokens("distillation"), run.tokens()[16:]
    assert len(windows) == 158 and torch.equal(windows[154:], held_out)

    def runs(rows):
        return set(map(tuple, rows.unfold(1, 31, 1).flatten(0, 1).tolist()))

    assert not runs(windows[:154]) & (runs(held_out) | runs(run.tokens("evaluation")))
    key = project.survey().plan.jobs["distill"].key
    project.configure(distill=distill, eval={"windows": 2}, **UNTRAINED)
    assert project.survey().plan.jobs["distill"].key == key
    project.configure(distill=distill | {"steps": 300}, **UNTRAINED)
    with pytest.raises(GsqflowError, match=r"distill\.data\.sequences needs 1500, and 4 more"):
        project.finish()
    assert not any(name.startswith("layers") for name in project.computed)


@pytest.mark.parametrize(
    ("decay", "name", "options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("constant", "constant_with_warmup", {}),
        ("cosine_restarts", "cosine_with_restarts", {"num_cycles": 2}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 8, "decay_type": "linear"}),
    ],
)
def test_rates_are_those_of_transformers(decay, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    (expected,) = optimization.get_scheduler(name, optimizer, 4, 44, options).lr_lambdas
    fractions = [lr_fraction(Distill(steps=44, warmup=4, decay=decay), step) for step in range(44)]
    assert fractions[:4] == [0.2, 0.4, 0.6, 0.8]  # theirs wastes a step at zero
    assert fractions[4:] == pytest.approx(list(map(expected, range(4, 44))))
