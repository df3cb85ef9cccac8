"""Holding a real run at a chosen moment."""

import os
import re
import signal
import time
from contextlib import contextmanager, suppress

EVERY_STEP = {"checkpoint_minutes": 1e-9}
STEPS = list(range(1, 13))


def publishing(name):
    """The moment when a job's files are written, and about to become its result."""
    return {"path": rf"scratch/{name.replace('/', '-')}-\w+ -> "}


# Five steps into layer 1's training, with the sixth checkpoint written but not yet in place.
MID_TRAINING = {"path": r"checkpoints/layers-001-gumbel", "after": 5}


@contextmanager
def paused(project, moment, *command):
    """Start a run and yield it, with the process of the job that has reached `moment`."""
    marker = project.folder / f"pause-{time.monotonic_ns()}"
    run = project.start(*command, fault=moment | {"action": "pause", "file": str(marker)})
    try:
        deadline = time.monotonic() + 900
        while not (marker.exists() and marker.read_text()):
            assert run.poll() is None, run.communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.02)
        yield run, int(marker.read_text())
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)
        raise
    finally:
        marker.unlink(missing_ok=True)


def steps_taken(project, layer):
    log = (project.output / f"logs/layers/{layer:03d}/gumbel.log").read_text()
    return [int(step) for step in re.findall(r"Step (\d+) of", log)]
