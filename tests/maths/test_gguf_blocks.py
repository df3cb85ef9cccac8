"""GGUF's blocks and K-quant scales, against the gguf library and plain arithmetic."""

import random
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from support.oracles import CODES, dense_weight
from support.reference import WARM, assert_trains_as_the_reference
from support.steps import step_with

from gsqflow.config.recipe import Gptq
from gsqflow.errors import GsqflowError
from gsqflow.formats.grid import Unrounded
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.table import TYPES, smallest_type
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.gguf.header import read_header
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import Solver
from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit, TrainedLinear

CPU = torch.device("cpu")
BLOCK_TOLERANCES = {"weights": (1e-4, 1e-4), "momenta": (1e-3, 1e-3), "scale_momenta": (1e-3, 1e-3)}


def read(data, name):
    """Dequantize with the library or, for what it lacks, as ggml's C code does."""
    if name not in ("q1_0", "q2_0"):
        return torch.tensor(
            gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType(TYPES[name].number))
        )
    blocks, values = data.numpy().reshape(-1, 18), []
    for block in blocks:
        scale, stream = (
            float(block[:2].view("<f2")[0]),
            int.from_bytes(block[2:].tobytes(), "little"),
        )
        if name == "q1_0":
            values += [scale if stream >> n & 1 else -scale for n in range(128)]
        else:
            values += [((stream >> 2 * n & 3) - 1) * scale for n in range(64)]
    return torch.tensor(values).view(len(data), -1)


def random_blocks(name, rows=3):
    own = gguf_format(name)
    solver = LayerSolver({"w": torch.randn(rows, 512)}, {"w": own}, Solver(Gptq()))
    return own.encode(solver.round_to_nearest("w").weight)


@pytest.mark.parametrize(
    ("bits", "group", "avoid", "name"),
    [
        (1, 128, [], "q1_0"),
        (1, 64, [], "q2_0"),
        (1, 256, ["q1_0"], "tq1_0"),
        ("ternary", 512, [], "tq1_0"),
        ("ternary", 128, [], "q2_0"),
        (2, 64, [], "q2_0"),
        (2, 64, ["q2_0"], "q4_0"),
        (2, 512, ["q2_0"], "q2_k"),
        (2, 32, [], "q4_0"),
        (3, 512, [], "q3_k"),
        (3, 128, [], "q4_0"),
        (4, 512, [], "q4_0"),
    ],
)
def test_the_smallest_type_holds_our_weights_exactly(bits, group, avoid, name):
    assert smallest_type(bits, group, avoid) == name
    codes = torch.tensor(CODES[bits], dtype=torch.int8)[torch.randint(len(CODES[bits]), (5, 512))]
    weight = QuantizedWeight(codes, torch.randn(5, 512 // group).bfloat16())
    assert torch.equal(read(gguf_format(name).encode(weight), name), dense_weight(weight))
    decoded = gguf_format(name).decode(gguf_format(name).encode(weight))
    assert torch.equal(decoded.dequantize(), dense_weight(weight))


@pytest.mark.parametrize(("name", "most_error"), [("q2_k", 0.13), ("q3_k", 0.03)])
def test_k_scales_fit_beside_blocks_of_zeros(name, most_error):
    weight = torch.randn(8, 512)
    weight[0, :256], weight[1, :16] = 0, 0
    rounded = LayerSolver({"w": weight}, {"w": gguf_format(name)}, Solver(Gptq())).round_to_nearest(
        "w"
    )
    stored = read(gguf_format(name).encode(rounded.weight), name)
    assert (stored - weight).square().mean() < most_error


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_1", "iq4_xs", "iq2_xs", "iq1_s"])
def test_a_blocks_scale_gets_its_true_gradient(name, fused):
    start = gguf_format(name).decode(random_blocks(name))
    linear = LinearInit(Unrounded(start.codes.float()), gguf_format(name).grid, 1e-9, 1e-2)
    hard = step_with(GumbelNoise(0, CPU), kappa=1e5, tau=1)
    drawn = TrainedLinear(start, linear, Engine(fused), 0).sample(hard)
    torch.testing.assert_close(drawn, start.dequantize(), atol=1e-4, rtol=1e-4)
    assert_trains_as_the_reference(start, linear, fused, steps=WARM[:1], **BLOCK_TOLERANCES)


def test_a_stored_q2_k_start_without_minimums_trains():
    q2_k = gguf_format("q2_k")
    start = replace(q2_k.decode(random_blocks("q2_k")), mins=None, min_scales=None)
    linear = LinearInit(Unrounded(start.codes.float()), q2_k.grid, 1e-4, 1e-2)
    assert_trains_as_the_reference(start, linear, **BLOCK_TOLERANCES)


def test_a_header_reads_as_the_library_does_and_damage_is_a_clear_error(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "x.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_array("nested", [["a", "bc"], ["é"]])
    writer.add_float64("number", 0.5)
    writer.add_tensor("plain", np.ones((3, 5), np.float32))
    writer.add_tensor(
        "blocks", random_blocks("q3_k").numpy(), raw_dtype=gguf.GGMLQuantizationType.Q3_K
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    header = read_header(path)
    assert header.values["number"] == 0.5
    for tensor in gguf.GGUFReader(path).tensors:
        expected = (
            tensor.tensor_type,
            tensor.shape.tolist()[::-1],
            tensor.data_offset,
            tensor.n_bytes,
        )
        assert tuple(vars(header.tensors[tensor.name]).values()) == (*expected, path)

    data, source = path.read_bytes(), random.Random(0)
    for _ in range(300):
        path.write_bytes(data[: source.randrange(len(data) - 64)])
        with pytest.raises(GsqflowError, match=r"x\.gguf"):
            read_header(path)
        place = source.randrange(300)
        path.write_bytes(data[:place] + source.randbytes(1) + data[place + 1 :])
        with suppress(GsqflowError):  # any other error fails the test
            read_header(path)
