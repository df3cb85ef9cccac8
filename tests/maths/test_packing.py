import random

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

from gsqflow.quant.grid import Grid, QuantizedWeight
from gsqflow.quant.packing import pack_weight, unpack_weight


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_packing_matches_compressed_tensors_and_round_trips(bits):
    source, grid = random.Random(bits), Grid(bits)
    for _ in range(30):
        rows, groups = source.randint(1, 9), source.randint(1, 7)
        codes = torch.randint(grid.low, grid.high + 1, (rows, 32 * groups), dtype=torch.int8)
        parts = pack_weight(QuantizedWeight(codes, torch.randn(rows, groups)), bits)
        assert parts["weight_packed"].nbytes * 8 == codes.numel() * bits
        assert torch.equal(parts["weight_packed"], pack_to_int32(codes, bits))
        assert torch.equal(unpack_from_int32(parts["weight_packed"], bits, codes.shape), codes)
        assert torch.equal(unpack_weight(parts).codes, codes)
