"""A layer's passes: each stream goes through a block once, and each linear is solved once."""

from collections import Counter

import pytest
import torch
from support.direct import Direct
from support.families import make_family, stock_load
from support.project import contents
from support.tiny import make_model

from gsqflow.activations.hessian import InputStatistics
from gsqflow.device import set_cpu_precision
from gsqflow.errors import GsqflowError
from gsqflow.methods.gptq import calibration
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import with_random_codes
from gsqflow.models import cpu_linear
from gsqflow.stage_io.io import JobIO

# Two passes and a part of a third, which also holds the held-out windows.
DATA = {"sequences": 70, "held_out": 2, "length": 32}
UNTRAINED = {"gumbel": {"steps": 0}, "data": DATA, "keep_activations": "all"}
ONE_STREAM = {"effort": "draft", "streams": 1, "gptq": {"drift_correction": 0}}
ONE_STREAM |= {"keep_intermediates": False}


def arrays(project, layer):
    (folder,) = project.output.glob(f"activations/{layer:03d}-*")
    return [contents(folder / name) for name in ("original.zarr", "quantized.zarr")]


@pytest.mark.parametrize(("changes", "streams"), [({}, 2), (ONE_STREAM, 1)])
def test_an_untrained_layer_takes_one_pass_of_each_stream_and_one_solution(
    changes, streams, tmp_path, monkeypatch
):
    make_model(tmp_path / "model", layers=3)
    project = Direct.around(tmp_path, **UNTRAINED | changes)
    project.finish("layers/000/propagate")
    tokens, solved, opened = Counter(), [], []
    forward, solve, model = cpu_linear._forward, LayerSolver.solve, JobIO.model

    def counting(linear, inputs):
        tokens[linear] += inputs[..., 0].numel()
        return forward(linear, inputs)

    monkeypatch.setattr(cpu_linear, "_forward", counting)
    monkeypatch.setattr(LayerSolver, "solve", lambda *a: solved.extend(a[1]) or solve(*a))
    monkeypatch.setattr(JobIO, "model", lambda io: opened.append(io) or model(io))
    project.finish("layers/001/propagate")
    assert list(tokens.values()) == [streams * 72 * 32] * 7
    assert len(solved) == len(set(solved)) == 7
    assert len(opened) == 1


@pytest.mark.parametrize(("family", "precision"), [("llama", "bfloat16"), ("gemma4", "float32")])
def test_pausing_starting_over_and_replaying_give_the_same_bytes(
    family, precision, tmp_path, monkeypatch
):
    make_family(tmp_path / "model", family)
    project = Direct.around(tmp_path, **UNTRAINED, cpu_precision=precision)
    project.finish("layers/000/propagate")
    results = project.output / "layers/000"
    paused, statistics = arrays(project, 1), contents(results / "hessian")

    next(project.output.glob("activations/001-*")).rename(tmp_path / "set aside")
    project.finish("layers/000/propagate")
    assert project.computed == {"layers/000/propagate"} and arrays(project, 1) == paused

    project.output.rename(tmp_path / "first")
    monkeypatch.setattr(calibration, "_pausable_batches", lambda *_: 1)
    project.finish("layers/000/propagate")
    again = contents(results / "hessian")
    assert all(again[name] == data for name, data in statistics.items() if name != "result.json")
    assert arrays(project, 1) == paused


def test_a_pass_pauses_for_an_input_whose_first_reader_stays_dense(tmp_path):
    # q_b_proj runs between the two readers of the block's input.
    make_family(tmp_path / "model", "deepseek_v3")
    values = {"effort": "draft", "gumbel": {"steps": 0}, "exclude": "q_a_proj"}
    run = Direct.around(tmp_path, **values).finish("layers/000/gptq")
    first, second, *_ = run.record(0, "hessian").metrics["shared_inputs"]
    assert (first, second) == (["self_attn.kv_a_proj_with_mqa"], ["self_attn.q_b_proj"])


def test_one_stream_gives_the_same_weights_whether_or_not_it_keeps_its_hessians(tmp_path):
    make_model(tmp_path / "model", layers=2)
    project = Direct.around(tmp_path, **ONE_STREAM, gumbel={"steps": 0})
    run = project.finish("layers/001/pack")
    expected = run.block(1).digest()
    assert not list(project.output.glob("layers/**/statistics*"))
    with pytest.raises(GsqflowError, match="were not kept"):
        run.tensors(1, "hessian")
    project.output.rename(tmp_path / "first")
    project.configure(**ONE_STREAM | {"keep_intermediates": True}, gumbel={"steps": 0})
    run = project.finish("layers/001/pack")
    assert run.block(1).digest() == expected
    assert run.tensors(1, "hessian")["mlp.down_proj.drift"].any()


@torch.no_grad()
def test_outputs_of_gptq_are_not_taken_for_those_of_a_trained_layer(tmp_path, monkeypatch):
    make_model(tmp_path / "model", layers=2, dtype=torch.float32)
    solve = LayerSolver.solve

    def solve_badly(solver, names, statistics):  # so that training is sure to do better
        results, damping = solve(solver, names, statistics)
        grids = {name: solver.formats[name].grid for name in names}
        return {name: with_random_codes(results[name], grids[name], 0) for name in names}, damping

    monkeypatch.setattr(LayerSolver, "solve", solve_badly)
    project = Direct.around(tmp_path, gumbel={"steps": 12}, keep_activations="all")
    run = project.finish()
    assert run.record(0, "gumbel").metrics["kept"] == "trained"
    outputs = stock_load(project.output / "model")(run.tokens().long(), output_hidden_states=True)
    torch.testing.assert_close(run.activations(1), outputs.hidden_states[1], atol=1e-4, rtol=1e-4)
    assert not list(project.output.glob("activations/000-*/solved.zarr"))


@pytest.mark.parametrize("shrinkage", [0.0, 0.2])
def test_a_hessian_from_bfloat16_stays_definite_where_loud_channels_go_together(shrinkage):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, 256, 512, generator=generator)
    inputs[..., :32] += 300 * torch.randn(1, 256, 1, generator=generator)
    inputs = inputs.bfloat16()
    set_cpu_precision("bfloat16")
    try:
        sums = InputStatistics(512, torch.device("cpu"), False, shrinkage)
        sums.add(inputs, None)
    finally:
        set_cpu_precision("float32")
    hessian, exact = sums.hessian.double(), inputs[0].double().T @ inputs[0].double() / 256
    assert torch.equal(hessian, hessian.T)
    error = (hessian - exact) / exact.diagonal().outer(exact.diagonal()).sqrt()
    # Shrinkage adds as much to each eigenvalue of the matrix with a diagonal of ones.
    assert torch.linalg.matrix_norm(error, 2) < max(shrinkage / 4, 1e-4)
