"""`effort`, the verdict of `plan`, `init`, and what a job asks of Slurm."""

import json
import os
import re
import shlex
from types import SimpleNamespace

import pytest
import snakemake_executor_plugin_slurm as plugin
import torch
import yaml
from recipes import SHAPES, stand_in
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

import gsqflow
from gsqflow import cli
from gsqflow.commands.choosing import best_fitting
from gsqflow.commands.plan import gather
from gsqflow.config.loading import validated
from gsqflow.config.variants import load_sweep
from gsqflow.driver import rules, slurm_plugin
from gsqflow.errors import GsqflowError
from gsqflow.models.projection import UNGATED
from gsqflow.models.shape import read_shape
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.cost.hardware import TRIAL_NOTICE, Machine
from gsqflow.store.output import look_at
from gsqflow.store.survey import FOR_A_PLAN, survey

CONSUMER = {"gpu_memory": "24GB", "tflops": 150, "disk_speed": "2GB", "disk": "300GB"}
CONSUMER |= {"host_memory": "64GB"}


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shape in SHAPES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(shape))


def work(model="llama-3.1-8b", **values):
    return survey(validated({"model": model, "hardware": CONSUMER} | values, "It"), FOR_A_PLAN)


def plan(model="llama-3.1-8b", **values):
    return gather(work(model, **values))


def of_stage(planned, stage, key):
    return next(row[key] for row in planned["stages"] if row["stage"] == stage)


def command(*words):
    return CliRunner().invoke(cli.app, words)


@pytest.mark.parametrize("target", [{}, {"target_size": "3.5GB"}])
def test_an_8b_at_standard_takes_one_night_on_a_consumer_card(target):
    planned = plan(effort="standard", **target)
    assert planned["fits"] and planned["disk_bytes"] <= 80e9
    assert planned["seconds"] <= 8 * 3600
    # No projection may be shorter than the training's matmuls alone.
    assert planned["seconds"] > 32 * 640 * 16 * 2048 * 6 * 218e6 / 150e12


@pytest.mark.parametrize(("model", "memory"), [("gemma-3-27b", "24GB"), ("llama-3.1-70b", "48GB")])
def test_larger_models_fit_their_cards(model, memory):
    hardware = {"gpu_memory": memory, "host_memory": "128GB", "disk": "1TB"}
    assert plan(model, effort="standard", hardware=hardware)["problems"] == []


def test_effort_sets_text_steps_and_distillation_and_any_key_overrides_it():
    configs = [work(effort=each).plan.config for each in (None, "quick", "standard", "best")]
    for amounts in (
        [c.data.sequences * c.data.length for c in configs],
        [c.gumbel.steps * c.gumbel.batch for c in configs],
    ):
        assert amounts == sorted(set(amounts))
    assert [config.distill.steps for config in configs] == [0, 0, 300, 1000]
    own = work(effort="standard", data={"length": 256}, gumbel={"epochs": 1}, distill=False).plan
    assert (own.config.data.sequences, own.config.data.length) == (1024, 256)
    assert own.config.gumbel.steps == 64 and "distill" not in own.jobs
    typed = {"effort": "best", "quant": {"format": "q4_k_m"}}
    assert "distill" in work(**typed).plan.jobs


def test_a_gpu_run_on_the_defaults_is_told_that_they_are_for_a_trial():
    assert plan()["notice"] == TRIAL_NOTICE
    assert not any(plan(**v)["notice"] for v in ({"effort": "quick"}, {"device": "cpu"}))


@pytest.mark.parametrize(
    ("hardware", "problem", "advice"),
    [
        ({"gpu_memory": "10GB"}, "gumbel needs .* GPU's memory", {"gumbel": {"state": "bfloat16"}}),
        ({"host_memory": "4GB"}, "of the host's memory, and it has 4 GB", None),
        ({"disk": "50GB"}, "of disk, and 50 GB is free", {"keep_intermediates": False}),
    ],
)
def test_plan_exits_1_and_offers_only_changes_that_fit(hardware, problem, advice, tmp_path):
    values = {"model": "llama-3.1-8b", "quant": {"bits": 2}, "data": {"length": 2048}}
    values |= {"keep_intermediates": True}
    for stated, code in ((CONSUMER, 0), (CONSUMER | hardware, 1)):
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(values := values | {"hardware": stated}))
        outcome = command("plan", "a.yaml")
        assert outcome.exit_code == code and ("The run fits." in outcome.output) == (not code)
    assert re.search(problem, outcome.output) and ("It fits with" in outcome.output) == bool(advice)
    assert gsqflow.plan(values)["advice"] == advice
    assert not advice or gsqflow.plan(values | advice)["fits"]


def test_advice_can_be_pasted_and_goes_over_an_effort_and_an_older_name(tmp_path):
    values = {"model": "llama-3.1-8b", "effort": "standard", "keep_hessians": True}
    values |= {"data": {"sequences": 4096, "length": 4096}, "hardware": CONSUMER | {"disk": "90GB"}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(values))
    flags = shlex.split(command("plan", "a.yaml").output.partition("It fits with ")[2])
    assert "keep_intermediates=false" in flags and command("plan", "a.yaml", *flags).exit_code == 0


def test_sizes_that_each_fit_the_disk_are_judged_together():
    one = plan(effort="draft", target_size="4GB")
    hardware = CONSUMER | {"disk": f"{2 * one['disk_bytes']}B"}
    values = {"model": "llama-3.1-8b", "effort": "draft", "hardware": hardware}
    sizes = {size: {"target_size": size} for size in ("3.8GB", "3.9GB", "4GB")}
    assert gsqflow.plan(values | {"target_size": "4GB"})["fits"]
    together = gsqflow.plan(values | {"variants": sizes})["4GB"]
    assert together["disk_bytes"] < 2 * one["disk_bytes"] < together["total"]["disk_bytes"]
    assert not together["fits"] and "3 variants together" in together["problems"][0]


@pytest.mark.parametrize(
    ("model", "size", "effort", "memory"),
    [
        ("qwen3-14b", "6GB", "standard", "12GB"),
        ("gemma-3-12b", "6GB", "standard", "12GB"),
        ("qwen3-30b-a3b", "12GB", "standard", "12GB"),
        ("gemma-3-27b", "12GB", "draft", "12GB"),
        ("gpt-oss-20b", "12GB", "standard", "24GB"),
        ("gemma-4-e2b", "2.5GB", "standard", "24GB"),
    ],
)
def test_these_fit_a_modest_card_and_write_for_a_tenth_of_the_run(model, size, effort, memory):
    hardware = CONSUMER | {"gpu_memory": memory, "host_memory": "32GB"}
    stated = {"model": model, "target_size": size, "hardware": hardware}
    chosen = best_fitting([{"effort": effort}], stated, 1e9)
    assert chosen.values.keys() <= {"effort", "data", "eval", *stated}  # so nothing is given up
    if model != "gemma-4-e2b":  # which fits the card
        assert of_stage(chosen.projections[0], "tokenize", "seconds") <= chosen.seconds / 10


def test_an_8b_draft_takes_a_quarter_of_an_hour_with_its_launches():
    hardware = CONSUMER | {"disk_speed": "1GB"}
    draft = work(effort="draft", target_size="4GB", hardware=hardware)
    assert gather(draft)["seconds"] <= 15 * 60
    assert sum(map(draft.estimates().launches, draft.pending)) > 32 * 4096


def test_a_padded_mixture_needs_its_16_bit_size_on_disk_only_once():
    planned = plan("glm-4.5-air", effort="standard", target_size="48GB")
    converted = of_stage(planned, "convert", "disk_bytes")
    assert 214e9 < converted <= planned["disk_bytes"] < 1.05 * converted < 400e9


@pytest.mark.parametrize(
    ("stage", "key", "smaller"),
    [
        ("gumbel", "gpu_memory_bytes", {"gumbel": {"state": "bfloat16"}}),
        ("gumbel", "gpu_memory_bytes", {"quant": {"bits": 4}}),
        ("gumbel", "gpu_memory_bytes", {"include": "mlp"}),
        ("gumbel", "gpu_memory_bytes", {"gpus": 2}),
        ("gumbel", "seconds", {"gumbel": {"pool": 64}}),
        ("propagate", "seconds", {"activation_type": "int8"}),
        ("hessian", "disk_bytes", {"keep_intermediates": False}),
    ],
)
def test_the_figures_follow_the_settings(stage, key, smaller):
    base = {"quant": {"bits": 2}, "data": {"sequences": 1024, "length": 2048}}
    base |= {"keep_intermediates": True}
    steps = {"gumbel": {"steps": 2000} | smaller.get("gumbel", {})}
    usual, changed = plan(**base, gumbel={"steps": 2000}), plan(**base | smaller | steps)
    assert of_stage(changed, stage, key) < 0.9 * of_stage(usual, stage, key)


@pytest.mark.parametrize("family", UNGATED)
def test_an_mlp_of_two_matrices_is_counted_as_transformers_builds_it(family, tmp_path):
    config = AutoConfig.for_model(family, num_hidden_layers=1)
    if family == "nemotron":  # whose default can't be built
        config.num_key_value_heads = 8
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    real = sum(p.numel() for n, p in model.named_parameters() if ".0." in n and p.ndim == 2)
    projected = sum(rows * columns for rows, columns in read_shape(tmp_path).linears(0).values())
    assert projected == real


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-ab, Some Card, 24564'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)


def test_init_writes_a_short_config_that_fits_the_machines_gpu(nvidia_smi, tmp_path):
    given = "--config", "hardware={disk: 500GB, host_memory: 32GB}"
    assert command("init", "llama-3.1-8b", "--size", "3.5GB", *given).exit_code == 0
    text, config = (
        (tmp_path / "gsqflow.yaml").read_text(),
        load_sweep([tmp_path / "gsqflow.yaml"]).configs[""],
    )
    assert (config.effort, config.target_bytes) == ("standard", 3_500_000_000)
    assert config.hardware.gpu_memory == 25_700_000_000
    assert len(text.splitlines()) < 16 and text.count("# ") >= 4
    assert command("plan", "gsqflow.yaml").exit_code == 0
    assert "exists already" in str(command("init", "llama-3.1-8b", "--size", "3GB").exception)
    assert (tmp_path / "gsqflow.yaml").read_text() == text


def test_init_has_a_chat_model_write_conversations(nvidia_smi, tmp_path):
    (tmp_path / "llama-3.1-8b/chat_template.jinja").write_text("{{ messages }}")
    given = "--config", "hardware={disk: 500GB, host_memory: 32GB}"
    assert command("init", "llama-3.1-8b", "--size", "3.5GB", *given).exit_code == 0
    assert look_at(tmp_path / "gsqflow.yaml").plan.config.data.source == "self_chat"


def test_init_adapts_to_the_model_or_writes_nothing(nvidia_smi, tmp_path):
    shape = SHAPES["gemma-3-27b"] | {"max_position_embeddings": 1024}
    (tmp_path / "gemma-3-27b/config.json").write_text(json.dumps(shape))
    roomy = "--config", "hardware={disk: 1TB, host_memory: 64GB}"
    assert command("init", "gemma-3-27b", "--size", "14GB", *roomy).exit_code == 0
    config = look_at(tmp_path / "gsqflow.yaml").plan.config
    assert (config.export, config.data.source, config.data.length) == (
        ["gguf"],
        "fineweb_edu",
        1024,
    )
    for model, size, message in (
        ("llama-3.1-8b", "1MB", "at least"),
        ("llama-3.1-8b", "big", "target_size"),
    ):
        assert message in str(
            command("init", model, "--size", size, "--file", "b", *roomy).exception
        )
    small = "--config", "hardware={disk: 1TB, host_memory: 64GB, gpu_memory: 8GB}"
    refused = command("init", "llama-3.1-70b", "--size", "30GB", "--file", "b", *small)
    assert "No config fits" in str(refused.exception)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("stated", "minutes"),
    [
        (90, 90),
        ("4h", 240),
        ("2d", 2880),
        ("1-12:30:00", 2190),
        ("45 min", 45),
        ("1-12", 2160),
        ("04:00:00", 240),
    ],
)
def test_a_time_limit_is_read_in_the_usual_ways(stated, minutes):
    assert validated({"model": "m", "slurm": {"max_time": stated}}, "It").slurm.max_time == minutes


@pytest.mark.parametrize(
    "slurm",
    [{"max_time": "soon"}, {"max_time": 1}, {"gres": "gpu:2"}, {"gres": "gpu", "gpu_model": "a"}],
)
def test_a_request_that_cannot_work_is_refused(slurm):
    with pytest.raises(GsqflowError, match="slurm"):
        validated({"model": "m", "slurm": slurm}, "It")


def test_a_size_without_its_unit_is_refused():
    with pytest.raises(GsqflowError, match="with its unit"):
        plan(hardware={"gpu_memory": 24})


def test_a_job_without_a_checkpoint_must_fit_slurms_limit_and_training_need_not():
    (problem,) = plan(effort="standard", slurm={"max_time": "1h"})["problems"]
    assert problem.startswith("tokenize takes")
    text = {"data": {"source": "fineweb_edu"}, "eval": {"source": "wikitext2"}}
    assert plan(effort="standard", slurm={"max_time": 10}, **text)["fits"]


def test_a_training_job_of_the_8b_recipe_is_projected_near_an_hour(tmp_path):
    planned = look_at(stand_in("llama-3.1-8b", tmp_path)).plan
    seconds = Estimates(planned, Machine.on_a_cluster(planned.config)).seconds(
        planned.at(1, "gumbel")
    )
    assert 640 * 64 * 4096 * 6 * 218e6 / 150e12 < seconds < 3600


@pytest.fixture
def mended(monkeypatch):
    monkeypatch.setattr(plugin, "set_gres_string", plugin.set_gres_string)
    slurm_plugin._mend_gres(plugin)


@pytest.mark.parametrize(
    ("slurm", "flag"),
    [
        ({"gres": "gpu:a100-sxm4-80gb"}, " --gres=gpu:a100-sxm4-80gb:2"),
        ({"gres": "gpu"}, " --gres=gpu:2"),
        ({"gpu_model": "a100-sxm4-80gb"}, " --gpus=a100-sxm4-80gb:2"),
    ],
)
def test_gpus_are_asked_for_on_one_node_in_either_way(slurm, flag, mended):
    from snakemake.iocontainers import Namedlist

    planned = work(gpus=2, slurm=slurm | {"constraint": "ib"}).plan
    training, packing = (
        rules._request(planned.at(0, n), planned.config) for n in ("gumbel", "pack")
    )
    stated = Namedlist(fromdict={key: value for key, value in training.items() if value})
    assert plugin.set_gres_string(SimpleNamespace(resources=stated)) == flag
    assert (training["nodes"], training["constraint"]) == (1, "ib")
    assert {key: value for key, value in packing.items() if value} == {"nodes": 1}
