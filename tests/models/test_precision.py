"""Where 16 bits are used, and where they give way to float32."""

import pytest
import torch
from support.direct import Direct
from support.spoilt import make_spoilt_model
from support.tiny import make_model, rewrite
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from gsqflow.activations.stream import Stream
from gsqflow.commands import plan
from gsqflow.device import matmul_type
from gsqflow.formats.grid import Unrounded
from gsqflow.models.block_model import BlockModel
from gsqflow.models.gpu_attention import fused_attention
from gsqflow.models.rounding import bfloat16_kl
from gsqflow.models.sources.checkpoint import CPU

GPU = torch.device("cuda")


def with_processor(monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("spoilt", [False, True])
def test_auto_takes_float32_for_a_spoilt_model_on_any_host(
    tmp_path, monkeypatch, spoilt, has_bfloat16
):
    with_processor(monkeypatch, has_bfloat16)
    make_spoilt_model(tmp_path / "model", 300 * spoilt)
    project = Direct.around(tmp_path, cpu_precision="auto", keep_activations=True)
    project.finish(until="capture")
    usual = torch.float32 if spoilt else torch.bfloat16
    assert matmul_type(CPU) == (usual if has_bfloat16 else torch.float32)
    assert matmul_type(GPU) == usual
    assert Stream(next(project.output.rglob("zarr.json")).parent, CPU).dtype == usual
    assert not project.read("preflight/result.json")["warnings"]


def test_a_stated_precision_holds(tmp_path):
    make_spoilt_model(tmp_path / "model")
    project = Direct.around(tmp_path, cpu_precision="bfloat16", cuda={"precision": "bfloat16"})
    project.finish(until="capture")
    assert matmul_type(CPU) == matmul_type(GPU) == torch.bfloat16


def test_scores_take_the_layers_precision_only_if_asked_to(tmp_path):
    make_model(tmp_path / "model", layers=1)
    project, kl = Direct.around(tmp_path), {}
    for precision in ("float32", "auto"):
        project.configure(
            cpu_precision="bfloat16", gumbel={"steps": 0}, eval={"precision": precision}
        )
        kl[precision] = project.finish().metrics["kl"]
    assert project.computed == {"evaluate"}
    assert kl["auto"] != kl["float32"] and kl["auto"] == pytest.approx(kl["float32"], rel=0.05)


def test_huge_logits_count_as_spoiling_and_the_emulation_rounds_as_autocast_does(tmp_path):
    """As in GPT-2, all logits share a large offset, which changes no probability."""

    def offset_logits(tensors):
        tensors["transformer.wte.weight"][:, 0] = 1
        tensors["transformer.ln_f.bias"][0] = -300

    make_model(tmp_path, "gpt2", layers=1, n_positions=128)
    rewrite(tmp_path, offset_logits)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens = torch.randint(stock.config.vocab_size, (1, 128))
    with torch.no_grad():
        exact = stock(tokens).logits.log_softmax(-1)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = stock(tokens).logits.float().log_softmax(-1)
    expected = float((exact.exp() * (exact - rounded)).sum(-1).median())
    assert expected > 0.05
    assert bfloat16_kl(BlockModel(tmp_path, CPU)) == pytest.approx(expected, rel=0.25)


def test_plan_projects_float32_once_preflight_has_asked_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_spoilt_model(tmp_path / "model")
    on_a_gpu = {"device": "cuda", "hardware": {"gpu_memory": "24GB"}}

    def projected(**changes):
        project.configure(**on_a_gpu | changes)
        facts = plan.gather(project.survey())
        gumbel = next(stage for stage in facts["stages"] if stage["stage"] == "gumbel")
        return gumbel["gpu_memory_bytes"], facts["activation_bytes"]

    project = Direct.around(tmp_path)
    unknown, stated = projected(), projected(cuda={"precision": "float32"})
    project.configure()
    project.finish(until="preflight")
    memory, activations = projected()
    assert memory >= stated[0] > unknown[0]
    assert activations == 2 * unknown[1]


def test_float32_attention_on_a_gpu_gets_as_many_keys_as_queries():
    queries, keys, values = torch.randn(1, 6, 5, 4), *torch.randn(2, 1, 2, 5, 4)
    expected = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    with torch.profiler.profile(record_shapes=True) as profile, fused_attention(GPU):
        actual = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        )
    (call,) = (e for e in profile.events() if e.name == "aten::scaled_dot_product_attention")
    assert call.input_shapes[:3] == [list(queries.shape)] * 3
    torch.testing.assert_close(actual, expected)


def test_unrounded_values_do_not_overflow_float16():
    assert Unrounded(torch.tensor([1e6, -1e6])).tensors("q")["q"].isfinite().all()
