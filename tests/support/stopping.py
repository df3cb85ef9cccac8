"""Ending an in-process job between two checkpoints, as a kill would."""

from contextlib import contextmanager

import pytest

from gsqflow.jobs.running import RunningJob


class Killed(BaseException):
    pass


@contextmanager
def killed_after(stage, steps):
    own, taken = RunningJob.after_step, []

    def after_step(running, state):
        taken.extend([None] * (running.job.stage == stage))
        if len(taken) > steps:
            raise Killed
        own(running, state)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunningJob, "after_step", after_step)
        yield
