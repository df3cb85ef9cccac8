import pytest
import torch
import zarr

from gsqflow.data.activations import ActivationSet, Stream
from gsqflow.errors import GsqflowError
from gsqflow.store.chunks import find_chunk_damage
from gsqflow.store.layout import ORIGINAL

CPU = torch.device("cpu")


def written(folder, dtype=torch.bfloat16):
    hidden = 1e5 * torch.randn(4, 8, 16)  # beyond float16's range
    stream = Stream.create(folder / ORIGINAL, hidden.shape, dtype, CPU)
    stream.write(range(4), hidden)
    return stream, hidden


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_streams_round_trip(dtype, tmp_path):
    stream, hidden = written(tmp_path, dtype)
    expected = hidden if dtype == torch.float32 else hidden.bfloat16().float()
    assert torch.equal(Stream(stream.path, CPU).read([3, 0]), expected[[3, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zarr_reads_our_chunks_and_we_read_its(dtype, tmp_path):
    stream, hidden = written(tmp_path, dtype)
    array = zarr.open_array(stream.path, mode="r+")
    assert torch.equal(torch.from_numpy(array[:]).view(dtype), hidden.to(dtype))
    array[0] = array[3]
    assert torch.equal(stream.read([0, -1]), hidden.to(dtype).float()[[3, 3]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "altered"])
def test_a_damaged_chunk_is_never_used(damage, dtype, tmp_path):
    stream, _ = written(tmp_path, dtype)
    assert find_chunk_damage(stream.path, thorough=True) is None
    chunk = stream.path / "c.2.0.0"
    data = chunk.read_bytes()
    chunk.unlink()
    if damage != "missing":
        altered = data[:50] + bytes([data[50] ^ 1]) + data[51:]
        chunk.write_bytes({"empty": b"", "cut": data[:-6], "altered": altered}[damage])
    with pytest.raises(GsqflowError, match=f"{ORIGINAL} is damaged"):
        stream.read([2])
    assert str(chunk) in find_chunk_damage(stream.path, thorough=damage == "altered")


def test_non_finite_states_are_not_written(tmp_path):
    stream, hidden = written(tmp_path)
    hidden[1, 2, 3] = torch.inf
    with pytest.raises(GsqflowError, match="NaN or infinite"):
        stream.write(range(4), hidden)


def test_targets_are_computed_once(tmp_path):
    stream, _ = written(tmp_path)
    ActivationSet(tmp_path, CPU, False).targets(lambda hidden: 2 * hidden)
    again = ActivationSet(tmp_path, CPU, False).targets(lambda _: pytest.fail("recomputed"))
    assert torch.equal(again.read([1]), 2 * stream.read([1]))
