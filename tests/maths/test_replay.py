"""The order of a graph's calls, with stand-ins for CUDA. Real recording needs a GPU."""

import warnings
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from gsqflow.errors import GsqflowError
from gsqflow.training.cuda_graph import Replayed


@pytest.fixture
def events(monkeypatch):
    events = []

    @contextmanager
    def recording(_graph, stream):
        events.append("record")
        yield

    stand_ins = {
        "Stream": Mock,
        "current_stream": Mock,
        "set_sync_debug_mode": Mock(),
        "stream": nullcontext,
        "graph": recording,
        "CUDAGraph": lambda: Mock(replay=lambda: events.append("replay")),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return events


@pytest.mark.parametrize(
    ("waits", "expected"), [(False, "run run record run replay replay"), (True, "run run run run")]
)
@pytest.mark.filterwarnings("ignore:called a sync")
def test_a_step_is_recorded_once_unless_it_waits(waits, expected, events):
    def step():
        events.append("run")
        if waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    replayed = Replayed()
    for _ in range(4):
        replayed(step)
    assert events == expected.split()


def test_a_failed_recording_names_the_way_out(events):
    replayed, step = Replayed(), Mock(side_effect=[None, None, RuntimeError("not permitted")])
    replayed(step)
    replayed(step)
    with pytest.raises(GsqflowError, match=r"cuda\.graphs: false"):
        replayed(step)
