"""Ending an in-process job between two checkpoints, as a kill would."""

from contextlib import contextmanager

import pytest

from gsqflow.jobs.checkpoints import Checkpoints


class Killed(BaseException):
    pass


@contextmanager
def killed_after(stage, steps):
    own, taken = Checkpoints.after_step, []

    def after_step(checkpoints, gather):
        taken.extend([None] * (checkpoints._job.job.stage == stage))
        if len(taken) > steps:
            raise Killed
        own(checkpoints, gather)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpoints, "after_step", after_step)
        yield
