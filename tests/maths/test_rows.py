"""Feedback between rows, and the scales of a sub-block in which one column is all that matters."""

import pytest
import torch

from gsqflow.activations import outputs
from gsqflow.activations.outputs import cost_left, output_costs, output_moments
from gsqflow.config.recipe import Gptq
from gsqflow.formats import scaling
from gsqflow.formats.lookup import gguf_format
from gsqflow.methods.allocation.rounding import rounding_errors
from gsqflow.methods.gptq import rows
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import Solver, gptq

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(bands, size):
    """Return the bands of a `G` with a few strong directions in each, as a head's queries have."""
    directions = torch.randn(bands, size, 3) * torch.rand(bands, size, 1)
    return directions @ directions.mT + 0.1 * torch.eye(size)


def test_the_outputs_costs_are_the_bands_of_their_weighted_covariance(monkeypatch):
    monkeypatch.setattr(outputs, "OUTPUT_BAND", 32)
    gradient = torch.randn(2, 300, 8).sign() @ torch.randn(8, 96)
    inputs = 1 + torch.rand(2, 300, 5)
    moments = sum(output_moments(inputs[[batch]], gradient[[batch]]) for batch in range(2))
    weighted = (gradient * inputs.norm(dim=-1, keepdim=True)).flatten(0, 1)
    whole = weighted.T @ weighted / weighted.square().sum(0).mean()
    whole = (0.75 * whole).diagonal_scatter(whole.diagonal() + outputs.DAMPING)
    expected = torch.stack([whole[n : n + 32, n : n + 32] for n in (0, 32, 64)])
    torch.testing.assert_close(output_costs(moments, tokens=3072), expected)


@pytest.mark.parametrize("size", [0, 1])
def test_outputs_that_are_unused_or_independent_have_no_costs(size):
    moments = output_moments(torch.ones(8, 512, 5), size * torch.randn(8, 512, 256))
    assert output_costs(moments, tokens=4096) is None


def test_each_tile_aims_at_the_best_weights_given_the_finished_rows():
    weight, costs = torch.randn(50, 32), correlated(2, 25)
    tiles, matrix = rows.RowTiles(weight, costs, 4), torch.block_diag(*costs)
    order = (matrix.diagonal() * weight.square().mean(1)).view(2, 25).argsort(descending=True)
    order = torch.cat([tile.flatten() for tile in (order + torch.tensor([[0], [25]])).chunk(4, 1)])
    matrix, inverse = matrix[order][:, order], InverseHessian.identity(32, CPU)
    errors = torch.zeros(0, 32)
    for target in tiles.targets():
        done = len(errors)
        original = weight[order][done : done + len(target)]
        move = -torch.linalg.solve(matrix[done:, done:], matrix[done:, :done] @ errors)
        torch.testing.assert_close(target, original + move[: len(target)], atol=1e-4, rtol=0)
        tiles.add(result := gptq(target, inverse, gguf_format("q4_0"), Solver(Gptq())))
        errors = torch.cat([errors, result.weight.dequantize() - original])
    torch.testing.assert_close((tiles.result().weight.dequantize() - weight)[order], errors)


@pytest.mark.parametrize("name", ["iq2_s", "q2_k"])
def test_tiles_lower_the_cost_in_the_outputs_of_linears_that_share_an_input(name):
    weights = {"q": torch.randn(128, 256), "k": torch.randn(5, 256), "v": torch.randn(16, 256)}
    costs = {"q": correlated(2, 64), "k": correlated(1, 5)}
    statistics = {"q.hessian": torch.eye(256), "q.drift": torch.zeros(256, 256)}

    def errors(tiles):
        formats, solver = dict.fromkeys(weights, gguf_format(name)), Solver(Gptq(row_tiles=tiles))
        results, _ = LayerSolver(weights, formats, solver, costs).solve([*weights], {**statistics})
        return {linear: results[linear].weight.dequantize() - weights[linear] for linear in weights}

    alone, tiled, whole = errors(1), errors(8), torch.block_diag(*costs["q"])
    before, after = ((each["q"].T @ whole @ each["q"]).trace() for each in (alone, tiled))
    assert after < 0.6 * before
    assert float(after / before) == pytest.approx(cost_left(costs["q"], 8), abs=0.1)
    assert torch.equal(alone["v"], tiled["v"])


@pytest.mark.parametrize("name", ["iq1_s", "iq2_s", "iq3_xxs", "q3_k", "q4_k", "iq4_xs"])
def test_the_column_that_makes_an_attention_sink_keeps_its_small_weights(name, monkeypatch):
    weight, importance = torch.randn(64, 256), torch.ones(256)
    weight[:, 37], importance[37] = 0.08 * torch.randn(64), 1e4
    stored_as, solver = gguf_format(name), Solver(Gptq(damping=1e-6))
    inverse = solver.invert("w", importance.diag(), KeptTogether.of(stored_as))

    def costs():
        solved = gptq(weight, inverse, stored_as, solver).weight.dequantize() - weight
        rounded = rounding_errors(weight, importance, stored_as, solver)
        return torch.stack([each.square().sum(0) @ importance for each in (solved, rounded)])

    wide = costs()
    monkeypatch.setattr(scaling, "DOMINANCE", 1e9)
    assert (wide < (0.8 if name in ("iq2_s", "iq3_xxs", "q3_k") else 1.001) * costs()).all()
