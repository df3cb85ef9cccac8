"""Training ahead of quantization, on text and on conversations."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.chats import make_chat_model
from support.direct import Direct
from support.families import make_family
from support.moments import EVERY_STEP
from support.project import contents
from support.spoilt import make_spoilt_model
from support.stopping import killed_after
from support.tiny import make_model, read_weights
from support.training import GRAPHS, trained_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.selection import Selection, select
from gsqflow.seeds import derive_seed
from gsqflow.training.schedule import batch_at

TEXT = {"source": "calibration.jsonl", "length": 32, "held_out": 3}
TRAIN = {"data": TEXT, "steps": 8, "batch": 4, "micro_batch": 3, "validation_steps": 4}
TRAIN |= {"rate": 3e-3}
TRAINING = {"train/data", "train/stage-0", "train/result"}


def project_in(folder, train=None, dropout=0.0, **changes):
    make_model(folder / "model", layers=1, dtype=torch.float32, attention_dropout=dropout)
    return Direct.around(folder, train=TRAIN | (train or {}), **changes)


def test_a_llama_from_random_weights_follows_a_plain_loop(tmp_path):
    own = {"init": "random", "warmup": 2, "decay": "cosine", "weight_decay": 0.5, "clip": 0.5}
    project = project_in(tmp_path, own)
    (tmp_path / "model/model.safetensors").unlink()
    curves = project.finish("train/result").training()

    stored = load_file(project.output / "train/data/tokens.safetensors")
    windows, held_out = (stored[name][:, 0].long() for name in ("training", "held_out"))
    assert len(windows) == 32
    torch.manual_seed(seed := derive_seed(0, "train", "0"))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "model"))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in ((1, 0.0), (2, 0.5))
    ]
    adam, losses = torch.optim.AdamW(groups, betas=(0.9, 0.99)), []
    for step in range(8):
        share = (step + 1) / 3 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 6)) / 2
        for group in adam.param_groups:
            group["lr"] = 3e-3 * share
        tokens = windows[batch_at(step, 4, 32, seed)]
        (loss := model(tokens, labels=tokens).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())

    assert curves["loss"][1:].tolist() == pytest.approx(losses, rel=1e-5)
    last = model(held_out, labels=held_out).loss.item()
    assert curves["held_out"].iloc[-1] == pytest.approx(last, rel=1e-5)
    assert last < curves["held_out"][0] - 0.5
    loaded = AutoModelForCausalLM.from_pretrained(project.output / "trained")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_a_killed_training_with_dropout_resumes_to_the_same_bytes(tmp_path):
    whole, killed = (project_in(tmp_path / name, dropout=0.2, **EVERY_STEP) for name in "ab")
    whole.finish("train/result")
    with killed_after("train", 5):
        killed.finish()
    assert list(killed.output.glob(".work/checkpoints/train-*"))
    killed.finish("train/result")
    assert contents(killed.output / "trained") == contents(whole.output / "trained")
    losses = (each.output / "train/stage-0/losses.safetensors" for each in (whole, killed))
    assert len({path.read_bytes() for path in losses}) == 1


def test_later_stages_take_the_trained_model_as_the_original(tmp_path):
    project = project_in(tmp_path / "a")
    source = contents(tmp_path / "a/model")
    run = project.finish()
    assert contents(tmp_path / "a/model") == source
    assert not torch.equal(
        *(
            w["lm_head.weight"]
            for w in (trained_weights(project), read_weights(tmp_path / "a/model"))
        )
    )

    (tmp_path / "b").mkdir()
    plain = Direct.around(tmp_path / "b", model=str(project.output / "trained"))
    assert plain.finish().metrics["kl"] == run.metrics["kl"]
    assert plain.export() == project.export()

    project.configure(train=TRAIN | {"gpus": 1, "micro_batch": 1}, quant={"bits": 4})
    assert not TRAINING & {job.name for job in project.survey().pending}
    project.configure(train=TRAIN | {"rate": 1e-3})
    work = project.survey()
    assert {job.name for job in work.finished} == {"train/data"}


def test_other_bytes_under_the_same_key_make_all_later_results_stale(tmp_path):
    project = project_in(tmp_path)
    project.finish()
    before = project.export()
    (project.output / "train/stage-0/result.json").unlink()
    project.finish()
    assert "train/stage-0" in project.computed and "layers/000/gptq" not in project.computed

    (project.output / "train/stage-0/result.json").unlink()
    project.configure(train=TRAIN, cpu_precision="bfloat16")
    project.finish()
    assert {"preflight", "tokens/calibration", "layers/000/gptq"} <= project.computed
    assert project.export() != before


def test_each_conversation_is_a_row_of_which_only_the_answer_is_learnt(tmp_path):
    make_chat_model(tmp_path / "model")
    answers = ["a" * n for n in (*range(1, 21), 99)]
    turns = [[("user", "QQ?"), ("assistant", answer)] for answer in answers]
    lines = (json.dumps({"messages": [{"role": r, "content": c} for r, c in t]}) for t in turns)
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    data = {"source": "chats.jsonl", "length": 64}
    project = Direct.around(tmp_path, train=TRAIN | {"data": data})
    run = project.finish("train/stage-0")
    stored = load_file(project.output / "train/data/tokens.safetensors")
    assert len(stored["held_out"]) == 2  # a tenth, and not the 32 that a long file would give
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    rows = torch.cat([stored["held_out"], stored["training"]])[:, 1]
    *whole, cut = (tokenizer.decode(row[row >= 0]) for row in rows)
    assert whole == [f"{answer}<|end|>" for answer in answers[:-1]] and set(cut) == {"a"}
    assert "1 conversations have more" in project.read("train/data/result.json")["warnings"][0]

    tokens, labels = stored["held_out"].long().unbind(1)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    expected = model(tokens, labels=labels).loss.item()
    assert run.training()["held_out"][0] == pytest.approx(expected, rel=1e-5)


def test_a_new_licence_reaches_the_export_and_retrains_nothing(tmp_path):
    project = project_in(tmp_path)
    project.finish()
    (tmp_path / "model/LICENSE").write_text("MIT")
    project.finish()
    assert project.computed == {"train/result", "export", "evaluate"}
    assert (project.output / "model/LICENSE").read_text() == "MIT"


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gemma3"])
def test_other_layouts_of_weights_load_in_transformers_as_they_were_trained(family, tmp_path):
    make_family(tmp_path / "model", family, torch.float32)
    project = Direct.around(tmp_path, train=TRAIN | {"steps": 1, "rate": 1e-4}, **EVERY_STEP)
    project.finish("preflight")
    folders = tmp_path / "model", project.output / "trained"
    before, after = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in folders)
    torch.testing.assert_close(after, before, atol=2e-4, rtol=0)
    assert any(not torch.equal(after[name], before[name]) for name in before)
    experts = ({name for name in read_weights(each) if "experts" in name} for each in folders)
    assert next(experts) == next(experts)  # which other engines read one linear at a time


def test_a_divergence_keeps_the_best_step_or_else_fails(tmp_path, monkeypatch):
    fraction = "gsqflow.training.whole_model.lr_fraction"
    monkeypatch.setattr(fraction, lambda _, step: 1.0 if step < 4 else math.nan)
    project = project_in(tmp_path)
    project.finish("train/result")
    record = project.read("train/stage-0/result.json")
    assert record["figures"]["best_step"] == 4 and "diverged" in record["warnings"][0]
    assert all(weight.isfinite().all() for weight in trained_weights(project).values())
    project.configure(train=TRAIN | {"validation_steps": 6})
    with pytest.raises(GsqflowError, match="diverged by step 6"):
        project.finish()


def stock_loss(folder, project):
    rows = load_file(project.output / "train/data/tokens.safetensors")["held_out"][:, 0].long()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(rows, labels=rows).loss.item()


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 1e-5), (torch.float16, 1e-6)])
def test_steps_below_the_spacing_of_16_bits_survive_and_are_reported(tmp_path, dtype, rate):
    make_model(tmp_path / "model", layers=1, dtype=dtype)
    AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32).save_pretrained(
        shutil.copytree(tmp_path / "model", tmp_path / "wide")
    )
    gains = {}
    for name in ("wide", "model"):
        project = Direct.around(tmp_path, model=name, train=TRAIN | {"rate": rate})
        project.finish("train/result")
        loss = stock_loss(project.output / "trained", project)
        said = project.read("train/stage-0/result.json")["figures"]
        assert said["trained_loss"] == pytest.approx(loss, abs=2e-6)
        gains[name] = stock_loss(tmp_path / name, project) - loss
    assert {weight.dtype for weight in trained_weights(project).values()} == {dtype}
    assert gains["model"] == pytest.approx(gains["wide"], rel=0.2)


def test_a_fine_tune_that_only_raises_the_loss_is_refused_and_not_repeated(tmp_path):
    project = project_in(tmp_path, {"rate": 3.0})
    for computed in ({"train/data", "train/stage-0"}, set()):
        with pytest.raises(GsqflowError, match="never lowered the held-out loss"):
            project.finish()
        assert project.computed == computed
    assert not (project.output / "trained").exists()


def test_a_model_that_bfloat16_spoils_is_trained_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    make_spoilt_model(tmp_path / "model")
    losses = {}
    for precision in ("auto", "float32", "bfloat16"):
        project = Direct.around(tmp_path, train=TRAIN | {"steps": 2}, cpu_precision=precision)
        losses[precision] = project.finish("train/stage-0").training()["loss"][1:].tolist()
        shutil.rmtree(project.output)
    assert losses["auto"] == losses["float32"] != losses["bfloat16"]


def test_an_epoch_is_shuffled_once_however_many_steps_it_has(monkeypatch):
    orders = [np.random.default_rng(derive_seed(7, "order", n)).permutation(10) for n in range(4)]
    seeds, generator = [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda s: seeds.append(s) or generator(s))
    taken = [row for step in range(13) for row in batch_at(step, 3, 10, 7)]
    assert taken == np.concatenate(orders)[:39].tolist()
    assert len(seeds) == 4


def test_bad_settings_are_refused_in_planning(tmp_path):
    project = project_in(tmp_path)
    (tmp_path / "qa.jsonl").write_text('{"question": "a", "answer": "b"}')
    graphs = {"data": GRAPHS, "curriculum": True}
    refused = {
        "either a `source` or `graphs`": {"data": {}},
        "yet to write": {"data": {"source": "self"}},
        "there is no file": {"data": "missing.txt"},
        "can't share evenly": {"gpus": 3},
        "takes all 2 steps": graphs | {"warmup": 2, "curriculum": {"steps": 2}},
        "curriculum needs examples": {"curriculum": True},
        "no example has any `steps`": graphs | {"data": TEXT | {"source": "qa.jsonl"}},
        "part of a mixture": {"data": TEXT | {"source": ["qa.jsonl", "calibration.jsonl"]}},
        "the latents take 5 more": graphs | {"data": GRAPHS | {"length": 124}},
        "20 at most": {"data": {"graphs": {"hops": 9}}},
        "train.rat: unknown key; did you mean train.rate": {"rat": 1},
        "did you mean train.curriculum.stages": graphs | {"curriculum": {"stage": 2}},
        "train.curriculum.mode: should be": graphs | {"curriculum": {"mode": "cot"}},
        "did you mean train.data.graphs.hops": {"data": {"graphs": {"hop": 2}}},
    }
    for message, changes in refused.items():
        project.configure(train=TRAIN | changes)
        with pytest.raises(GsqflowError, match=message):
            project.survey()
    project.configure(train=TRAIN, data={"source": "train_examples"})
    with pytest.raises(GsqflowError, match="needs `train` with examples"):
        project.survey()
    project.configure(train=TRAIN | graphs, quant={"format": "q4_0"})
    with pytest.raises(GsqflowError, match="nothing gives a GGUF file"):
        project.survey()
    project.configure(train=TRAIN)
    with pytest.raises(GsqflowError, match="no phase 1"):
        select(project.survey().plan, Selection(stage="train", phase="1"))
    (tmp_path / "model/model.safetensors").unlink()
    spec = project.survey().plan.spec
    with pytest.raises(GsqflowError, match="init: random"):
        spec.model.fetch(spec.config)


def test_a_run_without_train_may_read_from_folders_of_those_names(tmp_path):
    project = project_in(tmp_path)
    project.configure()
    project.finish("preflight")
    model = make_model(project.output / "trained", layers=1)
    project.configure(model=str(model))
    assert project.survey().pending
    project.configure(model=str(model), train=TRAIN)
    with pytest.raises(GsqflowError, match="lies in the output folder"):
        project.survey()
