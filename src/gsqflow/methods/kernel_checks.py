"""Each kernel beside the plain path, on a matrix small enough for a moment."""

import os

import torch
from torch import Tensor

from gsqflow.config.recipe import Gptq, Gumbel
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.compiled import without_cpu_kernels
from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq.inverse_hessian import KeptTogether, invert_hessian
from gsqflow.methods.gptq.solver import GptqResult, Solver, gptq
from gsqflow.methods.gsq.step import Step
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit, TrainedLinear
from gsqflow.process_group import SINGLE_PROCESS
from gsqflow.training.schedule import Schedule

# Two right ways to round a codebook part ways, and only many rows even their losses out. Triton's
# interpreter can't afford those.
ROWS, COLUMNS = 16 if os.environ.get("TRITON_INTERPRET") == "1" else 256, 256
TOLERANCE = 0.02  # a near tie may be rounded the other way; a wrong kernel is off by far more
# The two paths draw different noise, which so high a temperature drowns.
KAPPA, TAU = 1e7, 1e5
FORMATS: dict[str, CodeFormat] = {
    "uniform codes": Uniform(UniformGrid(3), 64, torch.float16),
    "scales and minimums": gguf_format("q4_k"),
    "a lookup table": gguf_format("iq4_nl"),
    "a codebook": gguf_format("iq3_xxs"),
}


@without_cpu_kernels()
def kernel_errors(device: torch.device) -> dict[str, float]:
    """Return how far each of Triton's results is from the plain one, relative to its size."""
    gradient = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(1)).to(device)
    errors = {}
    for name, weight_format in FORMATS.items():
        (solved, plain), (_, fused) = (_solved(weight_format, device, on) for on in (False, True))
        errors[f"GPTQ for {name}"] = _distance(plain, fused)
        steps = (_stepped(solved, weight_format, gradient, fused) for fused in (False, True))
        for part, *pair in zip(("sampling", "training"), *steps, strict=True):
            errors[f"{part} {name}"] = _distance(*pair)
    return errors


def cpu_kernel_errors() -> dict[str, float]:
    """Return the same for the loops that numba compiles."""
    errors, cpu = {}, torch.device("cpu")
    for name, weight_format in FORMATS.items():
        with without_cpu_kernels():
            _, plain = _solved(weight_format, cpu, fused=False)
        errors[f"GPTQ for {name}"] = _distance(plain, _solved(weight_format, cpu, fused=False)[1])
    return errors


def _solved(
    weight_format: CodeFormat, device: torch.device, fused: bool
) -> tuple[GptqResult, Tensor]:
    """Return GPTQ's result for a random matrix, and its loss."""
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(ROWS, COLUMNS, generator=random).to(device)
    inputs = torch.randn(2 * COLUMNS, COLUMNS, generator=random).to(device)
    inverse = invert_hessian(inputs.T @ inputs, 0.01, together=KeptTogether.of(weight_format))
    solved = gptq(weight, inverse, weight_format, Solver(Gptq(), fused))
    return solved, ((solved.weight.dequantize() - weight) @ inputs.T).norm()


def _stepped(
    solved: GptqResult, weight_format: CodeFormat, gradient: Tensor, fused: bool
) -> tuple[Tensor, Tensor]:
    """Return the sampled weights before a step, and how much the step changes them."""
    schedule = Schedule(Gumbel(steps=1, batch=1, kappa=(KAPPA, KAPPA), tau=(TAU, TAU)), 1, seed=0)
    step = Step(schedule, SINGLE_PROCESS, gradient.device)
    start = LinearInit(Unrounded(solved.unrounded, solved.metric), weight_format.grid, 1e-2, 1e-2)
    linear = TrainedLinear(solved.weight, start, Engine(fused), 0)
    before = linear.sample(step)
    linear.update(linear.reduce_scatter(gradient), step, 1.0)
    return before, linear.sample(step) - before


def _distance(expected: Tensor, actual: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
