"""Two runs never share an output, whatever the file system makes of `flock`."""

import errno
import fcntl
import os
import signal

import pytest

from gsqflow import files
from gsqflow.errors import GsqflowError
from gsqflow.store.layout import Layout
from gsqflow.store.output import exclusive, is_in_use


def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def on_this_machine_only(*_):
    """What a run on another machine sees of ours, under Lustre's `localflock`."""


@pytest.fixture
def holder(tmp_path, monkeypatch, flock):
    """The id of another process, which holds the output until it is killed."""
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.5)
    reading, writing = os.pipe()
    if not (process := os.fork()):
        try:
            with exclusive(Layout(tmp_path)):
                os.write(writing, b"held")
                signal.pause()
        finally:
            os._exit(1)
    os.close(writing)
    assert os.read(reading, 4) == b"held"
    yield process
    os.kill(process, signal.SIGKILL)
    os.waitpid(process, 0)


@pytest.mark.parametrize("flock", [unsupported, on_this_machine_only])
def test_a_second_run_is_refused_until_the_first_is_dead(tmp_path, holder, flock):
    layout = Layout(tmp_path)
    assert is_in_use(layout) or flock is on_this_machine_only
    with pytest.raises(GsqflowError, match="Another run is using"), exclusive(layout):
        pass
    os.kill(holder, signal.SIGKILL)
    with exclusive(layout):
        pass
    assert not is_in_use(layout)
