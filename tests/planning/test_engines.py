"""What planning says of vLLM and SGLang, and `init --for`. docs/engines.md has the evidence."""

import json

import pytest
from recipes import SHAPES
from typer.testing import CliRunner

from gsqflow import cli
from gsqflow.config.loading import validated
from gsqflow.config.variants import load_sweep
from gsqflow.planning.engines import engine_limits, vllm_refusals
from gsqflow.planning.notices import notices
from gsqflow.store.survey import FOR_A_PLAN, survey

LLAMA, QWEN = "llama-3.1-8b", "qwen3-30b-a3b"
SHALLOW = {"num_hidden_layers": 2}
MODELS = {
    LLAMA: SHAPES[LLAMA] | SHALLOW,
    QWEN: SHAPES[QWEN] | SHALLOW,
    "kimi": SHAPES["kimi-k2.5"]["text_config"] | SHALLOW,
    "mixtral": SHAPES[LLAMA] | SHALLOW | {"model_type": "mixtral", "num_local_experts": 8},
    "gpt_oss": SHAPES[QWEN] | SHALLOW | {"model_type": "gpt_oss"},
    "narrow": SHAPES[LLAMA] | SHALLOW | {"hidden_size": 576, "num_attention_heads": 9},
    "odd": SHAPES[LLAMA] | SHALLOW | {"intermediate_size": 32 * 129},
}
FOUR_BITS = {"quant": {"bits": 4}}
SIZED = {"target_size": "3GB", "export": "hf"}
ROOMY = "hardware={gpu_memory: 80GB, disk: 1TB, host_memory: 256GB}"


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shape in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(shape))


def planned(model, values):
    return survey(validated({"model": model} | values, "It"), FOR_A_PLAN).plan


def assert_says(said, expected):
    assert len(said) == len(expected), said
    assert all(words in line for words, line in zip(expected, said, strict=True)), said


@pytest.mark.parametrize(
    ("model", "values", "expected"),
    [
        (LLAMA, {"include": {"*": 2, "o_proj": 5, "mlp": 8}}, []),
        (LLAMA, {"include": {"*": 2, "q_proj": "ternary"}}, []),
        (LLAMA, {"exclude": ["gate_proj", "up_proj"]}, []),
        (LLAMA, {"include": {"*": 2, "v_proj": 4}}, ["v_proj is 4-bit in groups of 64"]),
        (LLAMA, {"include": ["*", {"pattern": "k_proj", "group_size": "row"}]}, ["3-bit by row"]),
        (LLAMA, {"exclude": "layers.1.mlp.up_proj"}, ["layer 1, mlp.gate_proj is 3-bit"]),
        (LLAMA, {"exclude": "up_proj", "export": "dense"}, []),
        (LLAMA, {"include": ["*", {"q_proj": 4}]} | SIZED, []),
        (LLAMA, {"exclude": "q_proj"} | SIZED, ["q_proj is unquantized"]),
        (LLAMA, {"quant": {"method": "littlebit", "bits": 1}}, ["Add `dense`"]),
        (LLAMA, {"quant": {"bits": 2, "group_size": "row"}}, []),
        ("kimi", {"exclude": "q_a_proj"}, ["kv_a_proj_with_mqa is 3-bit"]),
        (QWEN, {"quant": {"bits": 4, "group_size": "row"}}, []),
        (QWEN, {"quant": {"bits": 5, "group_size": "row"}}, ["`group_size: row`"]),
        (QWEN, {"quant": {"group_size": "row"}} | SIZED, ["`group_size: row`"]),
        ("gpt_oss", {"head": 8}, ["`head: bf16`"]),
        ("gpt_oss", {}, []),
        ("gpt_oss", SIZED, []),
    ],
)
def test_every_run_hears_what_vllm_refuses(model, values, expected):
    plan = planned(model, values)
    assert_says(vllm_refusals(plan), expected)
    assert set(vllm_refusals(plan)) <= set(notices(plan))


@pytest.mark.parametrize(
    ("model", "values", "expected"),
    [
        (LLAMA, {"include": {"*": 4, "mlp": 8}, "head": 8}, []),
        (LLAMA, {"quant": {"bits": "ternary"}, "head": 6}, ["has 2, 6."]),
        (LLAMA, SIZED, ["may have 2, 3, 5, 6."]),
        (LLAMA, SIZED | {"probe": {"bits": [4, 8]}}, []),
        (LLAMA, {"target_size": "3GB"}, []),
        (QWEN, {"quant": {"bits": 4, "group_size": 128}}, ["over 4 GPUs"]),
        (QWEN, FOUR_BITS, ["with expert parallelism. Or set `quant: {group_size: 32}`"]),
        (QWEN, {"quant": {"bits": 4, "group_size": 32}}, []),
        ("narrow", FOUR_BITS | {"include": "mlp"}, []),
        ("narrow", FOUR_BITS, ["over 2 GPUs", "unquantized: q_proj, k_proj, v_proj, o_proj."]),
        ("mixtral", FOUR_BITS, []),
        ("mixtral", SIZED | {"target_size": "5GB", "probe": {"bits": [4, 8]}}, []),
        ("mixtral", FOUR_BITS | {"head": 8}, ["skips mixtral's quantized head"]),
        ("gpt_oss", {"exclude": "experts"}, ["can't load a packed gpt_oss"]),
    ],
)
def test_the_limits_of_several_gpus_and_of_sglang(model, values, expected):
    assert_says(engine_limits(planned(model, values)), expected)


def init(model, *words):
    return CliRunner().invoke(cli.app, ["init", model, "--size", "3GB", "--config", ROOMY, *words])


@pytest.mark.parametrize(
    ("model", "words", "export", "group_size"),
    [
        (LLAMA, ["--for", "llama.cpp"], "gguf", 64),
        (LLAMA, ["--for", "vllm", "--tensor-parallel-size", "8"], "hf", 64),
        (QWEN, ["--for", "llama.cpp"], "gguf", 64),
        (QWEN, ["--for", "vllm"], "hf", 64),
        (QWEN, ["--for", "vllm", "--tensor-parallel-size", "8"], "hf", 32),
        ("odd", ["--for", "vllm"], "hf", 32),
        ("gpt_oss", ["head=bf16", "--for", "vllm"], "hf", 64),
    ],
)
def test_init_writes_a_config_for_the_engine(model, words, export, group_size, tmp_path):
    assert init(model, *words).exit_code == 0
    config = load_sweep([tmp_path / "gsqflow.yaml"]).configs[""]
    assert (config.export, config.quant.group_size) == ([export], group_size)


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        (LLAMA, ["exclude=v_proj", "--for", "vllm"], "v_proj is unquantized"),
        (LLAMA, ["exclude=nothing", "--for", "vllm"], "matches nothing"),
        (LLAMA, ["export=gguf", "--for", "vllm"], "needs `hf`"),
        (LLAMA, ["--tensor-parallel-size", "2"], "goes with `--for vllm`"),
        (QWEN, ["--for", "vllm", "--tensor-parallel-size", "16"], "over 16 GPUs"),
        ("gpt_oss", ["head=8", "--for", "vllm"], "can't load gpt_oss's head"),
    ],
)
def test_init_writes_nothing_that_the_engine_would_refuse(model, words, message, tmp_path):
    assert message in str(init(model, *words).exception)
    assert not (tmp_path / "gsqflow.yaml").exists()


def test_plan_shows_the_limits_and_they_are_no_failure():
    outcome = init(QWEN, "--for", "vllm")
    shown = " ".join(outcome.output.split())
    assert "over 8 GPUs" in shown and "SGLang loads only 4 and 8 bits" in shown
    assert CliRunner().invoke(cli.app, ["plan", "gsqflow.yaml"]).exit_code == 0
