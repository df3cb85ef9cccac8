"""Models of binary factors, through the real stages."""

import json
import shutil

import pytest
import torch
from support.direct import Direct
from support.families import edit_config, make_family, stock_load
from support.moments import EVERY_STEP
from support.oracles import stock_scores
from support.stopping import killed_after
from support.tiny import make_model, read_weights
from torch.utils._python_dispatch import TorchDispatchMode

import gsqflow
from gsqflow.commands import inspect, plan, status
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.selection import Selection
from gsqflow.store.output import look_at
from gsqflow.store.overview import overview

WIDE = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 48, "num_key_value_heads": 4}
FACTORS = {"method": "littlebit", "bits": 0.55}


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.seen.add(tuple(getattr(result, "shape", ())[-2:]))
        return result


def test_the_export_has_the_size_asked_for_and_generates_from_its_factors(tmp_path):
    make_model(tmp_path / "model", layers=2, dtype=torch.float32, attention_bias=True, **WIDE)
    distill = {"steps": 12, "batch": 16, "train": "codes", "code_rate": 7e-4, "rate": 1e-2}
    project = Direct.around(
        tmp_path, quant=FACTORS, gumbel={"steps": 20}, distill=distill, export=["hf", "dense"]
    )
    planned, run = plan.gather(project.survey()), project.finish()
    assert "can't load binary factors" in planned["notice"]
    layers = run.layers()
    assert (layers["trained_loss"] < layers["gptq_loss"]).all() and (
        layers["flipped_share"] > 0
    ).all()
    assert run.block(1, "distill").flipped_share(run.block(1)) > 0

    stored = read_weights(project.output / "model")
    size = sum(t.nbytes for name, t in stored.items() if "_proj.weight" in name)
    assert 0.95 * 0.55 <= 8 * size / run.metrics["quantized_weights"] <= 0.55
    assert (
        run.metrics["bits_per_weight"]
        == planned["bits_per_weight"]
        == 8 * size / run.metrics["quantized_weights"]
    )
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model-dense", tmp_path / "model", windows)
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=1e-3)

    model, dense = (
        gsqflow.load(project.output, device_map="auto"),
        stock_load(project.output / "model-dense"),
    )
    options = {"max_new_tokens": 5, "do_sample": False}
    with Shapes() as shapes:
        written = model.generate(windows[:1, :7], **options)
    assert torch.equal(written, dense.generate(windows[:1, :7], **options))
    assert not shapes.seen & {(320, 192), (192, 320), (192, 192)}
    assert sum(t.nbytes for t in model.state_dict().values()) == sum(
        t.nbytes for t in stored.values()
    )
    with pytest.raises(ValueError, match="binary factors"):  # and doesn't go on with random weights
        stock_load(project.output / "model")

    work = look_at(project.output)
    status.show(overview(work))
    inspect.show(json.loads(json.dumps(inspect.gather(work, Selection(1)), allow_nan=False)))
    edit_config(
        project.output / "model", lambda v: v["quantization_config"].update(format_version=2)
    )
    with pytest.raises(GsqflowError, match="later gsqflow"):
        gsqflow.load(project.output)


def test_one_path_with_a_larger_rank_for_k_and_v_resumes_to_the_same_bytes(tmp_path):
    make_model(tmp_path / "model", layers=1, **WIDE)
    quant = FACTORS | {"residual": False, "kv_factor": 2, "sign_gradient": "straight"}
    project = Direct.around(tmp_path, quant=quant, gumbel={"steps": 6}, **EVERY_STEP)
    expected = project.finish("layers/000/pack").tensors(0, "pack")
    ranks = [expected[f"self_attn.{name}_proj.weight_middle"].shape for name in "qk"]
    assert ranks == [(1, 35), (1, 70)]
    shutil.rmtree(project.output)
    with killed_after("factor_train", 3):
        project.finish()
    actual = project.finish("layers/000/pack").tensors(0, "pack")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_routed_experts_stay_dense_and_clashes_are_refused(tmp_path):
    make_family(tmp_path / "model", "qwen3_5_moe")
    project = Direct.around(tmp_path)
    for changes, message in [
        ({"quant": FACTORS}, "exclude: experts"),
        ({"quant": {"bits": 0.5}}, "needs `method: littlebit`"),
        ({"quant": {"kv_factor": 2}}, "kv_factor needs"),
        ({"quant": {"method": "littlebit"}}, "from 0.1 to 1"),
        ({"quant": FACTORS | {"bits": 0.05}}, "from 0.1 to 1"),
        ({"quant": FACTORS, "recipe": "paper"}, "staged phases"),
        ({"layers": {1: {"quant": FACTORS}}}, "must have the same"),
    ]:
        project.configure(**changes)
        with pytest.raises(GsqflowError, match=message):
            project.survey()
    project.configure(quant=FACTORS, exclude="experts", gumbel={"steps": 2})
    run = project.finish()
    windows = run.tokens("evaluation").long()
    loss = gsqflow.load(project.output, "float32")(input_ids=windows, labels=windows).loss
    assert loss.exp().item() == pytest.approx(run.metrics["perplexity"], rel=1e-3)
