"""Prove that the model can be quantized block by block, before anything costly starts."""

from contextlib import chdir

from gsqflow.evaluation.harness import load_task
from gsqflow.evaluation.tasks import ANSWERS_TASK
from gsqflow.export.gguf_vocabulary import Vocabulary
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.gguf.checkpoint import check_same_model
from gsqflow.models.preflight import check_replay
from gsqflow.models.structure import check_structure
from gsqflow.models.tokenizer import load_tokenizer
from gsqflow.store.records import read_record


def run(job: JobIO) -> Metrics:
    model = job.model()
    check_structure(model, job.config, job.spec.model.shape)
    tokenizer = load_tokenizer(model.folder, job.config.trust_remote_code)
    if job.start_file:
        check_same_model(job.start_file, model)
    elif "gguf" in job.config.export:
        Vocabulary(tokenizer)
    with chdir(job.spec.workdir):
        for name in job.spec.tasks.keys() - {ANSWERS_TASK}:
            load_task(name, job.spec.task_file(name))
    # The replay depends on the model alone, so that of another config stands. One with this
    # very key was set aside by `gsqflow rerun`.
    records = filter(None, map(read_record, job.layout.superseded.glob("preflight-*")))
    earlier = [record for record in records if record.settings["model"] == job.settings["model"]]
    if earlier and all(record.key != job.job.key for record in earlier):
        return earlier[0].metrics
    return {"replay_error": check_replay(model)}
