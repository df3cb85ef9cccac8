"""Prove that the model can be quantized block by block, before anything costly starts."""

from contextlib import chdir

from gsqflow.evaluation.harness import load_task
from gsqflow.evaluation.tasks import ANSWERS_TASK
from gsqflow.export.gguf_vocabulary import Vocabulary
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.gguf.checkpoint import check_same_model
from gsqflow.models.preflight import check_replay
from gsqflow.pipeline.stages.prepare import PreflightSettings


def run(settings: PreflightSettings, io: JobIO) -> Metrics:
    model = io.model()
    io.check_plan(model)
    tokenizer = io.tokenizer()
    if io.init_gguf.file:
        check_same_model(io.init_gguf.file, model)
    elif settings.exports_gguf:
        Vocabulary(tokenizer)
    with chdir(io.sources.workdir):
        for name in settings.tasks.keys() - {ANSWERS_TASK}:
            load_task(name, io.sources.task_files[name])
    # The replay depends on the model alone, so that of another config stands.
    for record in io.superseded():
        if record.settings["model"] == settings.model:
            return record.metrics
    return {"replay_error": check_replay(model)}
