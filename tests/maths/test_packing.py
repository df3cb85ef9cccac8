import random
import tracemalloc

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from support.oracles import CODES

from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import LookupGrid, UniformGrid
from gsqflow.formats.packing import pack_codes, packed_codes, unpack_codes
from gsqflow.formats.uniform import Uniform
from gsqflow.formats.weight import QuantizedWeight


@pytest.mark.parametrize(("grid", "bits"), [(1, 2), ("ternary", 2), (2, 2), (3, 3), (4, 4)])
def test_packing_matches_compressed_tensors_and_round_trips(grid, bits):
    source, values = random.Random(grid), torch.tensor(CODES[grid], dtype=torch.int8)
    for _ in range(30):
        rows, groups = source.randint(1, 9), source.randint(1, 7)
        codes = values[torch.randint(len(values), (rows, 32 * groups))]
        block = QuantizedBlock({"x": QuantizedWeight(codes, torch.randn(rows, groups))}, {})
        parts = block.packed({"x": Uniform(UniformGrid(grid), 32, torch.float32)})
        assert parts["x.weight_packed"].nbytes * 8 == codes.numel() * bits
        assert torch.equal(parts["x.weight_packed"], pack_to_int32(codes, bits))
        assert torch.equal(unpack_from_int32(parts["x.weight_packed"], bits, codes.shape), codes)
        assert torch.equal(QuantizedBlock.from_packed(parts).linears["x"].codes, codes)


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_of_any_width_pack_as_compressed_tensors_packs_them(bits):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (9, 96), dtype=torch.int8)
    assert torch.equal(pack_codes(codes, bits), pack_to_int32(codes, bits))
    assert torch.equal(unpack_codes(pack_codes(codes, bits), bits), codes)


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_gpus_way_of_unpacking_gives_the_same_codes(bits, monkeypatch):
    codes = torch.randint(-(1 << (bits - 1)), 1 << (bits - 1), (3, 64), dtype=torch.int8)
    packed = pack_codes(codes, bits)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert torch.equal(unpack_codes(packed, bits), codes)


@pytest.mark.parametrize("grid", [UniformGrid(6), LookupGrid([-43, -25, -8, 8, 25, 43])])
def test_a_large_table_is_packed_without_temporaries_of_its_size(grid):
    generator, half = torch.Generator().manual_seed(0), 1 << (grid.stored_bits - 1)
    places = torch.randint(len(grid.codes), (8003, 4096), generator=generator, dtype=torch.int32)
    codes = torch.tensor(grid.codes, dtype=torch.int8)[places]
    tracemalloc.start()  # which sees numpy's arrays
    packed = packed_codes(codes, grid)["weight_packed"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < codes.nbytes
    expected = pack_to_int32((places[::7] - half).to(torch.int8), grid.stored_bits)
    assert torch.equal(packed[::7], expected)
