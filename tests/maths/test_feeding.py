"""The pool's order and its reads, int8 activations, overlapped IO and the CPU's attention."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zarr
from torch.nn.functional import scaled_dot_product_attention

from gsqflow.activations import int8
from gsqflow.activations.chunks import find_chunk_damage
from gsqflow.activations.overlap import Background
from gsqflow.activations.pool import Pool
from gsqflow.activations.stream import Stream
from gsqflow.config.recipe import Gumbel
from gsqflow.errors import GsqflowError
from gsqflow.models.cpu_attention import quick_attention
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.portions import POOL_VISITS
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup
from gsqflow.training.schedule import Schedule


def schedules():
    source = random.Random(0)
    for seed in range(40):
        sequences, batch = source.randint(20, 90), source.randint(1, 6)
        steps = source.randint(3, 12) * sequences // batch
        pool = source.randint(6, sequences // 3 + 6)
        yield Schedule(Gumbel(steps=steps, batch=batch, pool=pool), sequences, seed)


def test_a_pool_meets_every_window_and_reads_each_at_most_twice():
    for schedule in schedules():
        uses = [window for batch in schedule.batches(SINGLE_PROCESS) for window in batch]
        assert len(uses) == schedule.gumbel.steps * schedule.gumbel.batch
        assert set(uses) == set(range(schedule.sequences))
        reads = []
        pool = Pool(
            lambda n, reads=reads: reads.append(n) or {"x": torch.tensor(n)},
            schedule.gumbel.pool,
            CPU,
        )
        pool.expect(uses, room=0)
        for window in uses:
            assert pool.take(window)["x"] == window
            assert len(pool._held) <= 2 * schedule.gumbel.pool
        assert max(Counter(reads).values()) <= POOL_VISITS and not pool._held


def test_threads_that_take_windows_out_of_order_get_the_right_ones():
    schedule = next(schedules())
    uses = [window for batch in schedule.batches(SINGLE_PROCESS) for window in batch]
    pool = Pool(lambda n: {"x": torch.tensor(n)}, schedule.gumbel.pool, CPU)
    pool.expect(uses, room=24)
    with ThreadPoolExecutor(4) as threads:
        assert [int(each["x"]) for each in threads.map(pool.take, uses)] == uses
    assert not pool._held and pool._room == 24


def test_processes_share_out_a_pools_batches_and_a_needless_pool_changes_nothing():
    pooled = Schedule(Gumbel(steps=30, batch=4, pool=8), 20, 0)
    halves = (pooled.batches(ProcessGroup(rank, 2)) for rank in range(2))
    assert [a + b for a, b in zip(*halves, strict=True)] == pooled.batches(SINGLE_PROCESS)
    for steps, pool in ((10, 8), (30, 20)):
        with_pool, without = (
            Schedule(Gumbel(steps=steps, batch=4, pool=each), 20, 0) for each in (pool, None)
        )
        assert with_pool.batches(SINGLE_PROCESS) == without.batches(SINGLE_PROCESS)


@pytest.mark.parametrize("width", [32, 96, 48, 7])
def test_int8_is_within_half_a_step_of_each_run(width):
    values = torch.randn(2, 5, width) * 10 ** torch.randint(-6, 6, (2, 5, 1)).float()
    values[0, 0] = 0
    stored = int8.encode(values)
    assert stored.shape == (2, 5, int8.row_bytes(width))
    runs = values.unflatten(-1, (-1, np.gcd(width, 32)))
    misses = (int8.decode(stored, width) - values).view_as(runs).abs()
    assert (misses <= 0.505 * runs.abs().amax(-1, keepdim=True) / 127).all()


def test_an_int8_stream_reads_as_the_docs_say_and_notices_damage(tmp_path):
    values, path = torch.randn(3, 4, 64), tmp_path / "set/original"
    stream = Stream.create(path, values.shape, torch.bfloat16, CPU, in_int8=True)
    stream.write(range(3), values, "Noise")
    stored = zarr.open_array(path, mode="r")[:]
    scales = (stored[..., 64:].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    expected = stored[..., :64].view(np.int8) * scales.repeat(32, -1)
    assert np.array_equal(Stream(path, CPU).read(range(3)), expected)
    rows, sums = torch.tensor([1, 3]), stream.row_sums(values)[2]
    assert np.array_equal(stream.read_rows(2, rows, sums[rows]), expected[2, [1, 3]])
    assert find_chunk_damage(path, thorough=True) is None
    (chunk := path / "c.2.0.0").write_bytes(bytes(chunk.stat().st_size))
    assert "c.2.0.0" in find_chunk_damage(path, thorough=True)
    with pytest.raises(GsqflowError, match="altered"):
        stream.read_rows(2, rows, sums[rows])
    with pytest.raises(GsqflowError, match="NaN or infinite"):
        stream.write([0], values[:1] / 0, "Noise")


def test_beside_a_gpu_a_write_runs_meanwhile_and_its_error_is_not_lost():
    go, done = threading.Event(), []
    with pytest.raises(ZeroDivisionError), Background(torch.device("cuda")) as background:
        background.run(lambda: done.append(go.wait(60)))
        assert not done
        go.set()
        background.run(lambda: 1 / 0)
    assert done == [True]


@pytest.mark.parametrize(("length", "groups"), [(128, 4), (300, 2)])
def test_the_cpus_attention_has_the_values_and_gradients_of_torchs(length, groups):
    inputs = [torch.randn(2, n, length, 16, requires_grad=True) for n in (4, groups, groups)]
    pull = torch.randn(2, 4, length, 16)

    def run(**options):
        attend = torch.nn.functional.scaled_dot_product_attention  # as transformers finds it
        outputs = attend(*inputs, enable_gqa=True, scale=0.3, **options)
        return outputs, *torch.autograd.grad((outputs * pull).sum(), inputs)

    for options in ({"is_causal": True}, {"is_causal": False}):
        expected = run(**options)
        with torch.autocast("cpu", torch.bfloat16), quick_attention(torch.empty(1, length)):
            actual = run(**options)
        assert ("Cat" in actual[0].grad_fn.name()) == options["is_causal"]
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_the_cpus_attention_for_one_new_token_is_torchs():
    queries, keys, values = torch.randn(3, 6, 1, 16), *torch.randn(2, 3, 2, 9, 16)
    expected = scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
    with torch.autocast("cpu", torch.bfloat16), quick_attention(torch.empty(3, 1)):
        actual = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, enable_gqa=True
        )
    assert (actual - expected).norm() < 0.02 * expected.norm()
