"""What a GPU does differently, as far as a CPU can do it too."""

import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.direct import Direct
from support.families import FAMILIES, make_family
from support.oracles import with_packed_layers
from support.profiles import change_cpu_profile
from support.shares import stored_shares
from support.steps import needs_triton
from torch.utils._python_dispatch import TorchDispatchMode

from gsqflow.activations import prefetch
from gsqflow.methods.gsq.trainer import BlockTrainer
from gsqflow.models.block_model import BlockModel
from gsqflow.portions import CPU_PORTIONS
from gsqflow.training.objectives import block
from gsqflow.training.tuning import Tuning

CPU = torch.device("cpu")
WAITING = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "bincount", "equal")


def with_room(monkeypatch, room):
    own = Tuning.workspace
    monkeypatch.setattr(Tuning, "workspace", lambda *given: replace(own(*given), room=room))


def results(folder, family, until="pack", **changes):
    make_family(folder / "model", family)
    project = Direct.around(folder, **{"gumbel": {"steps": 3, "batch": 5}} | changes)
    last = project.survey().plan.layers[-1]
    run = project.finish(until=f"layers/{last:03d}/{until}")
    trained = run.jobs().query("stage in ('gumbel', 'expert_gumbel')")["name"]
    return {name: project.read(f"{name}/result.json") for name in trained}


def files(records):
    return {name: (record["files"], record["figures"]) for name, record in records.items()}


@pytest.mark.parametrize("family", ["gemma4", "qwen3_moe"])
def test_resident_streamed_and_prefetched_data_give_the_same_bytes(family, tmp_path, monkeypatch):
    monkeypatch.setattr("gsqflow.device.CPU_PORTIONS", replace(CPU_PORTIONS, pass_tokens=64))
    expected = files(results(tmp_path / "streamed", family, start_layer=1, max_layers=2))
    change_cpu_profile(monkeypatch, batches_ahead=3)
    for room in (50_000, 10**9):  # the first holds only some of the experts' sequences
        with_room(monkeypatch, room)
        assert files(results(tmp_path / str(room), family, start_layer=1, max_layers=2)) == expected


def test_batches_are_loaded_ahead_in_other_threads_and_no_further(monkeypatch):
    change_cpu_profile(monkeypatch, batches_ahead=2)
    threads, loaded = {}, threading.Semaphore(0)

    def load(sequences):
        threads[sequences[0]] = threading.current_thread()
        loaded.release()
        if sequences[0] == 2:
            raise OSError("damaged")
        return {"n": torch.tensor(sequences)}

    feed = prefetch.Prefetcher(load, CPU)
    feed.expect([n] for n in range(9))
    assert [int(feed([n])["n"]) for n in (0, 99, 1)] == [0, 99, 1]
    assert all(loaded.acquire(timeout=60) for _ in range(5)) and set(threads) == {0, 1, 2, 3, 99}
    assert [n for n, thread in threads.items() if thread is threading.main_thread()] == [99]
    with pytest.raises(OSError, match="damaged"):
        feed([2])


@pytest.mark.parametrize("family", ["llama", "gemma4", "cohere"])
def test_frozen_attention_runs_once_and_the_loss_is_still_the_blocks(family, tmp_path, monkeypatch):
    # In Cohere's blocks, one norm feeds both the attention and the MLP.
    monkeypatch.setitem(FAMILIES, "cohere", ("cohere", {}, None))
    model, calls = make_family(tmp_path / "model", family, torch.float32), []
    attend = torch.nn.functional.scaled_dot_product_attention
    gumbel = {"steps": 30, "batch": 4, "tau": [0.5, 0.5], "logit_rate": 2e-5, "scale_rate": 3e-4}
    at_once = {"sequential": False}  # so that the targets are there before training
    plain = {"shrinkage": 1, "row_tiles": 1}  # a start that training is sure to beat
    only = {"include": "mlp", "max_layers": 1}
    project = Direct.around(tmp_path, **only, gumbel=gumbel, hessian=at_once, gptq=plain)
    project.finish(until="layers/000/gptq")
    with monkeypatch.context() as patch:
        patch.setattr(
            torch.nn.functional,
            "scaled_dot_product_attention",
            lambda q, *a, **k: calls.append(len(q)) or attend(q, *a, **k),
        )
        run = project.finish(until="layers/000/pack")
    assert sum(calls) == 20 + 2  # each sequence, and two looks at the first

    with torch.no_grad():
        target = model(input_ids=run.tokens().long(), output_hidden_states=True).hidden_states[1]
        actual = with_packed_layers(model, run)(
            input_ids=run.tokens().long(), output_hidden_states=True
        )
    power = target.square().mean(-1, keepdim=True)
    channels = (target.square() / power)[:16].mean((0, 1)).sqrt()
    by_token = ((actual.hidden_states[1] - target).square() / power / channels).mean(-1)
    expected = (by_token * stored_shares(project, 0)["block_output"])[16:].mean()
    norms = (run.block(0, stage).norms["input_layernorm.weight"] for stage in ("gptq", "gumbel"))
    assert torch.equal(*norms)
    figures = run.record(0, "gumbel").figures
    assert figures["kept"] == "trained" and figures["trained_loss"] == pytest.approx(
        float(expected), rel=1e-3
    )


class Recorder(TorchDispatchMode):
    """Notes each operation with its plain arguments, which a CUDA graph would keep for ever."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.calls.append((str(function), [each for each in args if isinstance(each, int | float)]))
        return function(*args, **kwargs or {})


@needs_triton
@pytest.mark.parametrize(
    ("family", "include"), [("llama", []), ("llama", "mlp"), ("deepseek_v3", "shared_experts")]
)
def test_a_step_never_waits_for_the_device_and_can_be_replayed(
    family, include, tmp_path, monkeypatch
):
    steps, compute = [], BlockTrainer._compute

    def recorded(trainer):
        with Recorder() as recorder:
            compute(trainer)
        steps.append(recorder.calls)

    monkeypatch.setattr(BlockTrainer, "_compute", recorded)
    with_room(monkeypatch, 10**9)
    # Triton's interpreter would take long over GPTQ, which is not in question here.
    results(tmp_path, family, until="gptq", include=include, max_layers=1)
    results(tmp_path, family, include=include, max_layers=1, cuda={"kernels": "triton"})
    assert len(steps) == 3 and len(steps[1]) > 100 and steps[1] == steps[2]
    assert not [name for name, _ in steps[1] if any(each in name for each in WAITING)]


@needs_triton
def test_the_triton_kernels_and_bfloat16_serve_the_stages(tmp_path):
    changes = {"max_layers": 1, "quant": {"bits": 3}, "include": ["o_proj", "experts"]}
    expected = results(tmp_path / "plain", "qwen3_moe", **changes)
    changes |= {
        "cpu_precision": "bfloat16",
        "cuda": {"kernels": "triton"},
        "gumbel": {"steps": 3, "batch": 5, "state": "bfloat16"},
    }
    for name, record in results(tmp_path / "fused", "qwen3_moe", **changes).items():
        assert record["key"] != expected[name]["key"]
        for loss in ("gptq_loss", "trained_loss"):
            assert record["figures"][loss] == pytest.approx(
                expected[name]["figures"][loss], rel=0.15
            )


@pytest.mark.parametrize("include", [[], "mlp"])
def test_a_step_compiles_whole_and_only_once(include, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("gsqflow.models.skeleton.speed_up_linears", lambda _: None)
    expected = results(tmp_path / "eager", "llama", include=include, max_layers=1)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    actual = results(
        tmp_path / "compiled", "llama", include=include, max_layers=1, cuda={"compile": True}
    )
    assert len(graphs) == 2  # the block and the loss
    assert files(actual) == files(expected)


def test_routers_choose_in_float32_under_autocast(tmp_path):
    make_family(tmp_path, "kimi_k2", n_routed_experts=64, num_hidden_layers=2)
    with BlockModel(tmp_path, CPU).block(1) as loaded:
        router, hidden = loaded.module.mlp.gate, torch.randn(500, 64).bfloat16()
        expected = router(hidden.float())
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(router(hidden), expected, rtol=0, atol=0)


def test_the_measured_activations_grow_with_the_sequence_and_leave_out_the_weights(
    tmp_path, monkeypatch
):
    measured = []

    def measuring(batch, _length, saved_bytes, _device):
        measured.append(saved_bytes())
        return batch

    monkeypatch.setattr(block, "micro_batch", measuring)
    for length in (16, 32):
        results(tmp_path / str(length), "llama", max_layers=1, data={"length": length})
    assert measured[1] == pytest.approx(2 * measured[0], rel=0.02)
    assert measured[0] > 16 * 4 * (3 * 96 + 4 * 64)  # the MLP's and the attention's rows alone
