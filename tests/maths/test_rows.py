"""Feedback between rows, and the scales of a sub-block in which one column is all that matters."""

import pytest
import torch

from gsqflow.activations import outputs
from gsqflow.activations.outputs import OutputCosts, output_costs, sketch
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


def test_the_sketch_finds_a_matrix_of_few_directions(monkeypatch):
    monkeypatch.setattr(outputs, "OUTPUT_DIRECTIONS", 32)
    gradient = torch.randn(2, 300, 8).sign() @ torch.randn(8, 100)
    inputs = 1 + torch.rand(2, 300, 5)
    first, second = (sketch(inputs[[batch]], gradient[[batch]]) for batch in range(2))
    weighted = (gradient * inputs.norm(dim=-1, keepdim=True)).flatten(0, 1)
    expected = weighted.T @ weighted / weighted.square().sum(0).mean()
    costs = output_costs({name: first[name] + second[name] for name in first}, tokens=3072)
    assert costs.directions.shape == (100, 32)
    torch.testing.assert_close(costs.diagonal, expected.diagonal())
    torch.testing.assert_close(
        costs.directions @ costs.directions.T, 0.75 * expected, atol=0.02, rtol=0
    )
    assert output_costs(sketch(inputs, 0 * gradient), tokens=600) is None


def random_costs(count):
    directions = torch.randn(count, 6) * torch.rand(count, 1)
    return OutputCosts(directions, directions.square().sum(1) + 0.1 * torch.rand(count))


def whole(costs):
    matrix = costs.directions @ costs.directions.T
    return matrix.diagonal_scatter(costs.diagonal + rows.DAMPING)


def test_each_tile_aims_at_the_best_weights_given_the_finished_rows():
    weight, costs = torch.randn(50, 32), random_costs(50)
    tiles, matrix = rows.RowTiles(weight, costs, 4), whole(costs)
    order = (matrix.diagonal() * weight.square().mean(1)).argsort(descending=True)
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
    costs = {"q": random_costs(128), "k": random_costs(5)}
    statistics = {"q.hessian": torch.eye(256), "q.drift": torch.zeros(256, 256)}

    def errors(tiles):
        formats, solver = dict.fromkeys(weights, gguf_format(name)), Solver(Gptq(row_tiles=tiles))
        results, _ = LayerSolver(weights, formats, solver, costs).solve([*weights], statistics)
        return {linear: results[linear].weight.dequantize() - weights[linear] for linear in weights}

    alone, tiled = errors(1), errors(8)
    before, after = (
        (each["q"].T @ whole(costs["q"]) @ each["q"]).trace() for each in (alone, tiled)
    )
    assert after < 0.6 * before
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
