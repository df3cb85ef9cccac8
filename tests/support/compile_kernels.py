"""Compile the kernels for GPUs, without one, as the product launches them. Prints JSON.

This is a script, since the tests' own process has Triton's interpreter turned on.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

# The argument is 80 or 90 for NVIDIA's cards, or a name such as gfx942 for AMD's.
if sys.argv[1].isdigit():
    TARGET, ASSEMBLY, BINARY = GPUTarget("cuda", int(sys.argv[1]), 32), "ptx", "cubin"
else:
    TARGET, ASSEMBLY, BINARY = GPUTarget("hip", sys.argv[1], 64), "amdgcn", "hsaco"
    torch.version.hip = "7.0"  # before the kernels are imported

from gsqflow.config.recipe import Gptq
from gsqflow.formats.entry_search import class_minima
from gsqflow.formats.grid import UniformGrid
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq.inverse_hessian import invert_hessian
from gsqflow.methods.gptq.kernels import round_columns
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.methods.gsq.kernels import FusedCodes
from gsqflow.methods.gsq.listed_kernels import FusedListedCodes
from support.steps import codes_of, start, step_with

compiled = []


def compile_in_place_of_running(kernel, *arguments, **_):
    named = dict(zip(kernel.arg_names, arguments, strict=True))
    declared = {each.name for each in kernel.params if each.is_constexpr}
    # As a launch does: a 1 becomes a constant, and multiples of 16 are marked.
    constants = {n: v for n, v in named.items() if n in declared or (type(v) is int and v == 1)}
    signature = {n: "constexpr" if n in constants else mangle_type(v) for n, v in named.items()}
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, (name, value) in enumerate(named.items())
        if name not in constants
        and (torch.is_tensor(value) or (type(value) is int and not value % 16))
    }
    source = ASTSource(kernel, signature, constants, aligned)
    result = triton.compile(source, TARGET)
    assembly = result.asm[ASSEMBLY]
    compiled.append(
        {
            "name": result.name,
            "target": re.search(r"target .*\b(sm_\w+|gfx\w+)", assembly)[1],
            "bytes": len(result.asm[BINARY]),
            "atomic": bool(re.search(r"\b(atom|red)\.|_atomic_", assembly)),
        }
    )


JITFunction.run = compile_in_place_of_running
for bits, size, dtype in ((2, 128, torch.bfloat16), (3, 33, torch.float32)):
    codes = codes_of(
        FusedCodes, start(UniformGrid(bits), (4, size)), state=dtype, first=2**33, shifts=2
    )
    scales = torch.ones(4)
    codes.update(codes.sample(scales, step_with(None), dtype), scales, step_with(None), 1e-4)
codes.accumulate(torch.ones(4, 33), scales, step_with(None))
for bits, search in ((2, "weighted"), (1, "paper")):
    scheme, solver = (
        Uniform(UniformGrid(bits), 64, torch.bfloat16),
        Solver(Gptq(scale_search=search), fused=True),
    )
    gptq(torch.randn(16, 128), invert_hessian(torch.eye(128), 0.01), scheme, solver)
for name, dtype in (
    ("iq2_xs", torch.bfloat16),
    ("iq3_s", torch.float32),
    ("iq4_nl", torch.float32),
):
    codes = codes_of(FusedListedCodes, start(gguf_format(name).grid, (4, 32)), state=dtype)
    codes.update(codes.sample(scales, step_with(None), dtype), scales, step_with(None), 1e-4)
codes.accumulate(torch.ones(4, 32), scales, step_with(None))
for size, numbered in ((8, True), (4, False)):
    class_minima(
        torch.ones(2, size, 48), torch.ones(2, size), torch.ones(512, size), numbered, True
    )
for name in ("iq2_xxs", "iq3_s", "iq1_m"):
    grid = gguf_format(name).grid
    grid.ranked(torch.ones(2, grid.vector, 48), torch.ones(2, grid.vector, grid.vector), 1, True)
for name, offsets in (("q4_k", torch.ones(2, 5, 48)), ("iq4_nl", None)):
    grid, values = gguf_format(name).grid, torch.ones(2, 32, 48)
    grid.best_trials(values, torch.ones(2, 32), torch.ones(2, 5, 48), offsets, True)
round_columns(torch.ones(2, 32, 48), torch.ones(2, 1, 48), torch.ones(2, 32, 32), grid)
print(json.dumps(compiled))
