"""The CPU's compiled loops, held to the plain path."""

import numba
import numpy as np
import pytest
import torch

from gsqflow.config.recipe import Gptq
from gsqflow.formats import cpu_kernels
from gsqflow.formats.compiled import without_cpu_kernels
from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.table import TRAINABLE
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq.inverse_hessian import KeptTogether, invert_hessian
from gsqflow.methods.gptq.solver import Solver, gptq_together

CODEBOOKS = [name for name in TRAINABLE if gguf_format(name).grid.vector > 1]
SCALAR = {name: gguf_format(name) for name in TRAINABLE if name not in CODEBOOKS} | {
    str(bits): Uniform(UniformGrid(bits), 64, torch.float16) for bits in (1, "ternary", 3)
}


def solved_both_ways(weight_format, rows):
    """Return the kernels' and the plain path's weights for two matrices, and their losses."""
    weights, inputs = torch.randn(2, rows, 256), torch.randn(2, 600, 256)
    inputs = (inputs + 0.03 * inputs @ torch.randn(256, 256)) * (0.5 * torch.randn(256)).exp()
    together = KeptTogether.of(weight_format)
    inverses = [invert_hessian(each.T @ each, 0.01, together=together) for each in inputs]

    def solve():
        results = gptq_together(list(weights), inverses, weight_format, Solver(Gptq()))
        return torch.stack([result.weight.dequantize() for result in results])

    with without_cpu_kernels():
        plain = solve()
    both = solve(), plain
    return both, [((each - weights) @ inputs.mT).square().sum() for each in both]


@pytest.mark.parametrize("name", SCALAR)
def test_single_codes_are_those_of_the_plain_path(name):
    (compiled, plain), _ = solved_both_ways(SCALAR[name], rows=83)
    # A near tie that is rounded the other way changes the rest of its row.
    assert (compiled == plain).all(-1).float().mean() > 0.95


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebook_loses_next_to_nothing_by_trying_near_entries_only(name):
    _, (compiled, plain) = solved_both_ways(gguf_format(name), rows=67)
    assert compiled < 1.025 * plain


@pytest.mark.parametrize("name", CODEBOOKS)
def test_the_search_returns_valid_vectors_with_their_true_costs(name):
    grid, rows = gguf_format(name).grid, 2 * cpu_kernels.TILE + 3
    vectors = grid.typical_code * torch.randn(2, grid.vector, rows)
    vectors[:, :3, 0], vectors[:, :, 1] = 0, 1e3 * vectors[:, :, 1]
    metric = torch.eye(grid.vector) + 0.1 * torch.randn(2, grid.vector, grid.vector).tril()
    codes, costs = (each[:, 0] for each in grid.ranked(vectors, metric, 1))
    torch.testing.assert_close(costs, (metric @ (codes - vectors)).square().sum(1))
    found = codes.mT.flatten(0, 1)
    assert torch.equal(grid.at(grid.indices(found)).abs(), found.abs())
    if name in ("iq2_xxs", "iq2_xs", "iq3_xxs"):
        assert ((found < 0).sum(1) % 2 == 0).all()
    assert torch.equal(grid.nearest(found.float()), found.float())


@pytest.mark.parametrize("name", CODEBOOKS)
def test_values_that_are_not_finite_still_get_an_entry(name):
    grid = gguf_format(name).grid
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0])[torch.randint(4, (50, 8))]
    codes = grid.nearest(values)
    assert torch.equal(grid.at(grid.indices(codes)).abs(), codes.abs())


@pytest.mark.parametrize("name", CODEBOOKS)
def test_training_starts_at_the_given_codes_and_has_no_candidate_twice(name):
    grid = gguf_format(name).grid
    values = grid.typical_code * torch.randn(20, 64)
    codes = grid.nearest(values + 0.2 * grid.spacing * torch.randn(20, 64))
    listed = grid.candidates(codes, Unrounded(values), 1)
    assert torch.equal(listed.pick(listed.costs.argmin(0)), codes.flatten())
    is_same = (listed.choices[:, None] == listed.choices).all(2)
    assert (is_same.sum(0) == 1).all()


def test_a_kernel_compiles_where_no_folder_can_take_the_cache(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def fill(values):
        values[0] = 7

    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(fill)
    cpu_kernels._kernel("f4[::1]")(fill)(values := np.zeros(1, np.float32))
    assert values[0] == 7
