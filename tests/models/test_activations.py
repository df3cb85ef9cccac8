import shutil

import pytest
import torch
import zarr

from gsqflow.activations.arrays import ORIGINAL
from gsqflow.activations.chunks import find_chunk_damage
from gsqflow.activations.sets import ActivationSet, StateStream
from gsqflow.activations.stream import Stream
from gsqflow.errors import GsqflowError
from gsqflow.models.states import States

CPU = torch.device("cpu")


def written(folder, dtype=torch.bfloat16):
    hidden = 1e5 * torch.randn(4, 8, 16)  # beyond float16's range
    stream = Stream.create(folder / ORIGINAL, hidden.shape, dtype, CPU)
    stream.write(range(4), hidden, "A test")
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
    with pytest.raises(GsqflowError, match="Layer 3's output holds NaN or infinite"):
        stream.write(range(4), hidden, "Layer 3's output")


def test_targets_are_computed_once(tmp_path):
    stream, _ = written(tmp_path)
    ActivationSet(tmp_path, 0, CPU, False).targets(lambda all: (States(2 * x.hidden) for x in all))
    again = ActivationSet(tmp_path, 0, CPU, False).targets(lambda _: pytest.fail("recomputed"))
    assert torch.equal(again.read([1]), 2 * stream.read([1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_single_rows_are_read_and_checked(dtype, tmp_path):
    stream, hidden = written(tmp_path, dtype)
    rows, sums = torch.tensor([1, 6]), stream.row_sums(hidden[2])
    assert torch.equal(stream.read_rows(2, rows, sums[rows]), stream.read([2])[0, rows])
    chunk = stream.path / "c.2.0.0"
    data = chunk.read_bytes()
    row_bytes = 16 * dtype.itemsize
    for bit in range(8 * row_bytes):
        altered = bytearray(data)
        altered[6 * row_bytes + bit // 8] ^= 1 << bit % 8
        chunk.write_bytes(altered)
        with pytest.raises(GsqflowError, match="is damaged"):
            stream.read_rows(2, rows, sums[rows])
    assert len(stream.read_rows(2, rows[:1], sums[rows[:1]])) == 1  # row 6 isn't even read


def test_side_inputs_reach_their_layers_and_their_loss_is_noticed(tmp_path):
    side = {"input.0.0": torch.randn(4, 8, 2), "input.1.0": torch.arange(70000, 70032).view(4, 8)}
    stream = StateStream.create(tmp_path / ORIGINAL, (4, 8, 16), torch.bfloat16, CPU)
    stream.write_states(range(4), States(torch.randn(4, 8, 16), side), "A test")

    def layer_0(batches):
        for states in batches:
            assert list(states.side) == ["input.0.0"]
            yield States(states.hidden, {"shared.kv.full.0": torch.ones(4, 2, 8, 3)})

    targets = ActivationSet(tmp_path, 0, CPU, False).targets(layer_0)
    assert sorted(targets.side) == ["input.1.0", "shared.kv.full.0"]
    assert targets.read_states([3], 1).side["input.1.0"].tolist() == side["input.1.0"][3:].tolist()
    assert find_chunk_damage(targets.path, thorough=True) is None
    shutil.rmtree(targets.side["shared.kv.full.0"].path)
    assert "shared.kv.full.0" in find_chunk_damage(targets.path, thorough=False)
