"""Formats of other kinds than ours, through the same interface, and with no output folder."""

import math
from itertools import product

import gguf
import pytest
import torch
from support.steps import FixedNoise, step_with
from support.toys.iq4_nl import IQ4_NL

from gsqflow.config.recipe import Gptq, Gumbel
from gsqflow.formats.base import GgufFormat
from gsqflow.formats.bit_fields import join_bits, read_half, split_bits
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.table import GgufType
from gsqflow.formats.uniform import Uniform
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import Solver, factor_hessian, gptq
from gsqflow.methods.gsq.layer import train_codes
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.sampler import Place, PlainCodes
from gsqflow.models.checkpoint import Checkpoint
from gsqflow.tensor_files import save_tensors
from gsqflow.training.layer import LayerProblem
from gsqflow.training.runtime import Runtime


class Q4_1(GgufFormat):
    """Free minimums: a scale and a minimum, both in float16, for each 32 weights."""

    has_plain_scales = False

    def search_scales(self, weight, importance, search):
        low, high = weight.view(len(weight), -1, 32).aminmax(dim=-1)
        return self._weight(torch.zeros_like(weight, dtype=torch.int8), (high - low) / 15, low)

    def encode_blocks(self, codes, scales, weight):
        return [scales, -weight.min_scales.reshape(-1, 1), join_bits(codes + 8, 4, 16)]

    def decode_blocks(self, blocks):
        scales, lows = (read_half(blocks[:, n : n + 2]) for n in (0, 2))
        return self._weight(split_bits(blocks[:, 4:], 4, 16) - 8, scales, lows)

    def _weight(self, codes, scales, lows):
        mins = torch.ones_like(lows, dtype=torch.int8)
        return QuantizedWeight(codes, scales.half(), None, mins, -lows.half(), torch.tensor(8))


# Odd levels with an even number of minus signs, as in llama.cpp's 2-bit codebooks.
ENTRIES = [each for each in product((-3, -1, 1, 3), repeat=4) if math.prod(each) > 0]
FORMATS = {
    "free minimums": Q4_1.of(GgufType(3, 3, 32, 20, 4, "")),
    "lookup table": IQ4_NL.of(GgufType(20, 25, 32, 18, 4, "")),
    "vector codebook": Uniform(Codebook(ENTRIES), 32, torch.float16),
}


class OutputError:
    is_static, micro_batch = True, 4

    def __init__(self):
        self.weight = torch.randn(16, 160)
        self.inputs = torch.randn(40, 16, 24) @ torch.randn(24, 160) + torch.randn(40, 16, 160)
        self.hessian = self.inputs.flatten(0, 1).T @ self.inputs.flatten(0, 1)

    def describe(self):
        return "a linear's own output"

    def expect(self, batches):
        pass

    def __call__(self, parameters, _sequences, on_device):
        return self.of(parameters["linear.weight"], on_device)

    def of(self, weight, sequences=slice(None)):
        return (self.inputs[sequences] @ (weight - self.weight).T).square().mean()


def assert_allowed(weight, own):
    assert torch.equal(own.grid.nearest(weight.codes.float()), weight.codes.float())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_solved_trained_packed_and_read_back(name, tmp_path):
    own, error = FORMATS[name], OutputError()
    solver = LayerSolver({"linear": error.weight}, {"linear": own}, Gptq())
    statistics = {"linear.hessian": error.hessian, "linear.drift": 0 * error.hessian}
    rounded, solved = solver.round_to_nearest("linear"), solver.solve(["linear"], statistics)[0]
    assert (
        error.of(solved["linear"].weight.dequantize()) < error.of(rounded.weight.dequantize()) / 2
    )

    initial = QuantizedBlock({"linear": rounded.weight}, {})
    outcome = train_codes(
        LayerProblem(0, initial, lambda _: error, held_out=range(32, 40), length=16),
        formats={"linear": own},
        rates={"linear": (2e-4, 2e-3)},
        load_unrounded=lambda: {"linear": rounded.unrounded},
        gumbel=Gumbel(steps=100, batch=4, noise_batch=2, scale_rate=2e-3),
        seed=0,
        runtime=Runtime(),
    )
    trained = outcome.block.linears["linear"]
    assert outcome.metrics["trained_loss"] < 0.7 * outcome.metrics["gptq_loss"]
    assert outcome.metrics["flipped_share"] > 0.01
    for weight in (solved["linear"].weight, trained):
        assert_allowed(weight, own)

    save_tensors(path := tmp_path / "packed.safetensors", outcome.block.packed({"linear": own}))
    assert torch.equal(Checkpoint([path]).read("linear.weight"), trained.dequantize())
    if isinstance(own, GgufFormat):
        data, number = own.encode(trained), gguf.GGMLQuantizationType(own.gguf_type.number)
        assert torch.equal(
            torch.tensor(gguf.dequantize(data.numpy(), number)), trained.dequantize()
        )
        assert torch.equal(own.decode(data).dequantize(), trained.dequantize())
        assert own.size(trained) == data.numel()


def test_gptq_by_vectors_matches_a_naive_one():
    own, error, entries = FORMATS["vector codebook"], OutputError(), torch.tensor(ENTRIES).double()
    result = gptq(error.weight, factor_hessian(error.hessian, 0.01, vector=4), own, Solver()).weight
    damped = error.hessian.double() + 0.01 * error.hessian.diagonal().mean() * torch.eye(160)
    left, inverse = error.weight.double(), damped.inverse()
    scales, expected = result.scales.double().repeat_interleave(32, 1), torch.empty_like(left)
    for vector in error.hessian.diagonal().view(-1, 4).sum(1).argsort(descending=True).tolist():
        part = slice(4 * vector, 4 * vector + 4)
        expected[:, part] = entries[torch.cdist(left[:, part] / scales[:, part], entries).argmin(1)]
        shares = inverse[part, part].inverse() @ inverse[part]
        left = left - (left[:, part] - expected[:, part] * scales[:, part]) @ shares
        inverse = inverse - inverse[:, part] @ shares
    assert torch.equal(result.codes, expected.to(torch.int8))


@pytest.mark.parametrize("name", ["lookup table", "vector codebook"])
def test_listed_candidates_get_the_gradient_that_autograd_gives(name):
    grid, scales, upstream = FORMATS[name].grid, torch.randn(5), torch.randn(5, 32)
    unrounded = torch.empty(160).uniform_(grid.low, grid.high)
    codes = grid.nearest(unrounded).to(torch.int8)
    (initial,) = initial_logits(codes, unrounded, grid, Prior(), slice(None))
    logits, noise = initial.values.clone().requires_grad_(), torch.randn(initial.values.shape)
    probabilities = ((100 * logits + noise) / 4).softmax(0).unsqueeze(-1)
    expected = (probabilities * initial.candidates.choices).sum(0).view(5, 32) * scales[:, None]
    (expected * upstream).sum().backward()

    ours, step = PlainCodes(initial, Place(32, 160)), step_with(FixedNoise(noise))
    assert torch.equal(ours.hard().flatten(), codes)
    torch.testing.assert_close(ours.sample(scales, step, torch.float32), expected.detach())
    ours.update(upstream, scales, step, 1e-4)
    torch.testing.assert_close(ours.momentum, 0.05 * logits.grad, atol=1e-3, rtol=1e-3)
