"""Every place where the simulated runs reach into gsqflow, other than through `Direct`."""

from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace
from unittest.mock import patch

import torch

from gsqflow.config.loading import read_values, with_changes
from gsqflow.planning.graph.baseline import PROGRAMS
from gsqflow.planning.graph.registry import STAGES
from gsqflow.training.loss import NormalizedError
from support import direct


def gpu_stages():
    """Return the stages of which some job uses a GPU: for generated text, or without a server."""
    settings = SimpleNamespace(generated_share=1, served_as=None, server=None)
    # The baseline's jobs hold a GPU for llama.cpp, which can't run on the simulated one.
    ours = (stage for stage in STAGES.values() if stage.name not in PROGRAMS)
    return {stage.name for stage in ours if stage.uses_gpu(settings)}


def read_config(path, *changes):
    return reduce(with_changes, changes, read_values([path], None))


def download_model(project):
    """`Direct` expects the weights to be there."""
    spec = project.survey().plan.spec
    spec.model.fetch(spec.config)


def around_each_job(watch):
    """Have `Direct` run each job within the context `watch(name, stage)`."""
    produce = direct.produce

    def watched(running, *arguments):
        with watch(running.job.name, running.job.stage):
            produce(running, *arguments)

    return patch.object(direct, "produce", watched)


@contextmanager
def tensor_left_on_the_cpu():
    """A fault that a run on the CPU can't notice."""
    initialize = NormalizedError.__init__

    def faulty(error, *arguments):
        initialize(error, *arguments)
        error._channel_weights = error._channel_weights.cpu()

    with patch.object(NormalizedError, "__init__", faulty):
        yield


@contextmanager
def wait_in_the_step(only_while_capturing):
    """gsqflow tries a step before it records one, and so sees a wait that is in every step."""
    call = NormalizedError.__call__

    def faulty(error, *arguments):
        loss = call(error, *arguments)
        if torch.cuda.is_current_stream_capturing() or not only_while_capturing:
            loss.item()
        return loss

    with patch.object(NormalizedError, "__call__", faulty):
        yield
