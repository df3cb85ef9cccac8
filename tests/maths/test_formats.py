"""Every GGUF type through the one interface, with no output folder."""

from itertools import product

import gguf
import pytest
import torch
from support.steps import codes_of, start

from gsqflow.config.recipe import Gptq, Gumbel
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import Unrounded
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.table import TRAINABLE, TYPES, fitting_type, types_for
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import KeptTogether, invert_hessian
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.methods.gsq.layer import train_codes
from gsqflow.methods.gsq.listed import ListedCodes
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.tensor_files import save_tensors
from gsqflow.training.layer import LayerProblem
from gsqflow.training.runtime import Runtime

CODEBOOKS = [name for name in TRAINABLE if gguf_format(name).grid.vector > 1]


class OutputError:
    is_static, micro_batch = True, 4

    def __init__(self, width=256):
        self.weight = torch.randn(16, width)
        self.inputs = torch.randn(40, 16, 24) @ torch.randn(24, width) + torch.randn(40, 16, width)
        self.hessian = self.inputs.flatten(0, 1).T @ self.inputs.flatten(0, 1)

    def describe(self):
        return "a linear's own output"

    def expect(self, batches):
        pass

    def __call__(self, parameters, _sequences, on_device):
        return self.of(parameters["linear.weight"], on_device)

    def of(self, weight, sequences=slice(None)):
        return (self.inputs[sequences] @ (weight - self.weight).T).square().mean()


def by_library(data, name):
    return torch.tensor(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name.upper()]))


def rounded(weight, name):
    return LayerSolver({"w": weight}, {"w": gguf_format(name)}, Solver(Gptq())).round_to_nearest(
        "w"
    )


def train(initial, unrounded, weight_format, error):
    return train_codes(
        LayerProblem(0, initial, lambda _: error, held_out=range(32, 40), length=16),
        formats={"linear": weight_format},
        rates={"linear": (2e-4, 4e-3 / 2 ** (weight_format.gguf_type.bits_per_weight - 1))},
        load_unrounded=lambda: unrounded,
        gumbel=Gumbel(steps=100, batch=4, noise_batch=4, scale_rate=2e-3),
        seed=0,
        runtime=Runtime(),
    )


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_type_is_solved_trained_packed_and_read_by_the_library(name, tmp_path):
    own, error = gguf_format(name), OutputError()
    solver = LayerSolver({"linear": error.weight}, {"linear": own}, Solver(Gptq()))
    statistics = {"linear.hessian": error.hessian, "linear.drift": 0 * error.hessian}
    nearest, solved = solver.round_to_nearest("linear"), solver.solve(["linear"], statistics)[0]
    errors = [error.of(each.weight.dequantize()) for each in (solved["linear"], nearest)]
    assert errors[0] < errors[1] / 2

    initial = QuantizedBlock({"linear": nearest.weight}, {})
    outcome = train(initial, nearest.unrounded_tensors("linear"), own, error)
    trained = outcome.block.linears["linear"]
    assert outcome.metrics["trained_loss"] < 0.7 * outcome.metrics["gptq_loss"]
    assert outcome.metrics["flipped_share"] > 0.01

    save_tensors(path := tmp_path / "packed.safetensors", outcome.block.packed({"linear": own}))
    assert torch.equal(Checkpoint([path]).read("linear.weight"), trained.dequantize())
    for weight in (solved["linear"].weight, trained):
        data = own.encode(weight)
        assert torch.equal(by_library(data, name), weight.dequantize())
        assert own.size(weight) == data.numel()


@pytest.mark.filterwarnings("ignore:invalid value")  # some random scales are NaN
@pytest.mark.parametrize("name", TRAINABLE)
def test_any_bytes_decode_as_in_the_library_and_encode_to_themselves(name):
    data = torch.randint(256, (200, TYPES[name].size), dtype=torch.uint8)
    data = data[by_library(data, name).isfinite().all(1)][:128].view(64, -1)
    weight = gguf_format(name).decode(data)
    assert torch.equal(weight.dequantize(), by_library(data, name))
    assert torch.equal(gguf_format(name).encode(weight), data)


@pytest.mark.parametrize("name", TRAINABLE)
def test_zeros_and_extreme_rows_stay_finite_and_close(name):
    weight = torch.randn(5, 512) * torch.tensor([[1.0], [0], [1e-9], [50], [1]])
    weight[0, :256], weight[4] = 0, weight[4].abs() + 1
    stored = by_library(gguf_format(name).encode(rounded(weight, name).weight), name)
    misses = (stored - weight).square().mean(1).sqrt()
    assert (misses < 0.7 * weight.square().mean(1).sqrt() + 1e-4).all()


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_rounding_beats_the_librarys_own(name):
    weight = torch.randn(64, 256)
    theirs = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[name.upper()])
    ours = rounded(weight, name).weight.dequantize()
    assert (ours - weight).norm() < (by_library(torch.tensor(theirs), name) - weight).norm()


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_0"])
def test_a_type_is_fitted_whatever_the_scale_search(name):
    weight, formats = torch.randn(8, 256), {"w": gguf_format(name)}
    paper = LayerSolver(
        {"w": weight}, formats, Solver(Gptq(scale_search="paper"))
    ).round_to_nearest("w")
    assert torch.equal(paper.weight.dequantize(), rounded(weight, name).weight.dequantize())


def test_free_minimums_beat_any_four_evenly_spaced_levels_with_a_zero():
    weight = torch.randn(64, 256)
    groups, steps = weight.view(-1, 16), torch.linspace(-2, 2, 400).view(-1, 1, 1)
    tied = ((groups / steps).round().clamp(-2, 1) * steps - groups).square().sum(-1).amin(0).sum()
    assert (rounded(weight, "q2_k").weight.dequantize() - weight).square().sum() < 0.85 * tied


def test_q2_k_without_minimums_is_trained_packed_and_read_by_the_library():
    """Earlier releases stored such weights."""
    q2_k, error = gguf_format("q2_k"), OutputError()
    values = error.weight / 0.9
    codes, multipliers = values.round().clamp(-2, 1).to(torch.int8), torch.full((16, 16), 9)
    stored = QuantizedWeight(codes, torch.full((16, 1), 0.1).half(), multipliers.to(torch.int8))
    initial = QuantizedBlock.from_tensors(QuantizedBlock({"linear": stored}, {}).tensors())
    outcome = train(initial, Unrounded(values.clamp(-2.5, 1.5)).tensors("linear"), q2_k, error)
    assert outcome.metrics["trained_loss"] < 0.7 * outcome.metrics["gptq_loss"]
    packed = QuantizedBlock.from_packed(outcome.block.packed({"linear": q2_k})).linears["linear"]
    assert packed.parts().keys() == {"codes", "scales", "multipliers"}
    assert torch.equal(by_library(q2_k.encode(packed), "q2_k"), packed.dequantize())


def every_vector(name):
    """List a codebook in full, from the library's table."""
    table = getattr(gguf.quants, name.upper())
    table.init_grid()
    entries = torch.tensor(table.grid).view(table.grid_shape)
    if name.startswith("iq1"):
        return entries
    signs = torch.tensor(list(product((1.0, -1.0), repeat=entries.shape[1])))
    signs = signs[signs.prod(1) > 0] if name in ("iq2_xxs", "iq2_xs") else signs
    return (entries.unsqueeze(1) * signs).flatten(0, 1)


@pytest.mark.parametrize("name", ["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_s"])
def test_the_search_in_a_codebook_is_nearly_as_good_as_trying_every_vector(name):
    grid, vectors = gguf_format(name).grid, every_vector(name)
    values = grid.typical_code * torch.randn(100, grid.vector)
    metric = torch.eye(grid.vector) + 0.1 * torch.randn(grid.vector, grid.vector).tril()
    least = torch.cdist(values @ metric.T, vectors @ metric.T).amin(1).square()
    codes, costs = grid.ranked(values.T[None], metric[None], 4)
    found = codes[0].permute(0, 2, 1).float()
    assert torch.cdist(found.flatten(0, 1), vectors).amin(1).max() == 0
    torch.testing.assert_close(costs[0], ((found - values) @ metric.T).square().sum(-1))
    assert (costs[0].diff(dim=0) > -1e-3).all() and costs[0, 0].sum() < 1.02 * least.sum()


@pytest.mark.parametrize("name", ["iq2_s", "q4_k"])
def test_gptq_by_sub_blocks_passes_on_errors_as_a_naive_one_does(name):
    own, error = gguf_format(name), OutputError(512)
    inverted = invert_hessian(error.hessian, 0.01, together=KeptTogether.of(own))
    result = gptq(error.weight, inverted, own, Solver(Gptq()))
    damped = error.hessian.double() + 0.01 * error.hessian.diagonal().mean() * torch.eye(512)
    left, inverse, stored = error.weight.double(), damped.inverse(), result.weight.dequantize()
    steps = result.weight.fine_scales.repeat_interleave(own.SCALING.sub_block, 1)
    for part in inverted.order.view(-1, own.grid.vector):
        seen = result.weight.codes[:, part] + (left - stored)[:, part] / steps[:, part]
        expected = own.grid.confine(seen.float())
        torch.testing.assert_close(result.unrounded[:, part], expected, atol=0.02, rtol=0)
        shares = inverse[part][:, part].inverse() @ inverse[part]
        left = left - (left - stored)[:, part] @ shares
        inverse = inverse - inverse[:, part] @ shares


@pytest.mark.parametrize("name", ["iq4_nl", *CODEBOOKS])
def test_listed_candidates_start_at_the_nearest_codes(name):
    begun = start(gguf_format(name).grid, (5, 32))
    assert torch.equal(codes_of(ListedCodes, begun).hard().view(5, 32), begun[0])


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_row_that_does_not_fit_takes_the_nearest_type_that_does(name):
    assert fitting_type(name, 512) == name and fitting_type(name, 100) == "f16"
    wanted = TYPES[name].bits_per_weight
    least = min(abs(TYPES[each].bits_per_weight - wanted) for each in types_for(576))
    assert abs(TYPES[fitting_type(name, 576)].bits_per_weight - wanted) == least


def test_shrinkage_lowers_the_error_on_inputs_of_another_kind():
    seen, errors = OutputError(), []
    other = torch.randn(2000, 256) * seen.inputs.flatten(0, 1).std(0)
    statistics = {"w.hessian": seen.hessian, "w.drift": 0 * seen.hessian}
    for shrinkage in (0, 0.4):
        settings = Gptq(shrinkage=shrinkage)
        solver = LayerSolver({"w": seen.weight}, {"w": gguf_format("q4_k")}, Solver(settings))
        miss = solver.solve(["w"], dict(statistics))[0]["w"].weight.dequantize() - seen.weight
        errors.append((other @ miss.T).square().mean())
    assert errors[1] < 0.8 * errors[0]
