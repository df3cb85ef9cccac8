"""Prove that the model can be quantized, exported and scored, before anything costly starts."""

from contextlib import chdir
from typing import Any

from gsqflow.evaluation.harness import load_task
from gsqflow.evaluation.questions import read_questions
from gsqflow.evaluation.server_checks import check_ahead
from gsqflow.evaluation.tasks import ANSWERS_TASK
from gsqflow.models.preflight import check_replay
from gsqflow.models.rounding import bfloat16_kl
from gsqflow.models.sources.tokenizer import check_embedded
from gsqflow.planning.graph.preflight import BFLOAT16_KL, PreflightSettings
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.other_files import check_baseline_files


def run(settings: PreflightSettings, io: JobIO) -> Metrics:
    model = io.model()
    if not settings.is_rewritten:
        io.check_plan(model)
    check_baseline_files(io, model)
    tokenizer = io.tokenizer()
    with chdir(io.sources.workdir):
        for name in settings.tasks:
            check_task(name, tokenizer, io)
        if settings.served:
            files = {name: io.sources.task_file(name) for name in settings.tasks}
            check_ahead(settings.served, files, tokenizer)
    # The replay depends on the model alone, so that of another config stands.
    earlier = (
        record.metrics for record in io.superseded() if record.settings["model"] == settings.model
    )
    metrics = next(earlier, {})
    if BFLOAT16_KL not in metrics:
        with model.ends():  # which the model's own pass holds throughout in any case
            metrics = metrics or {"replay_error": check_replay(model)}
            metrics = metrics | {BFLOAT16_KL: bfloat16_kl(model)}
    io.rehearse(model)
    return metrics


def check_task(name: str, tokenizer: Any, io: JobIO) -> None:
    files, rows = io.sources.task_files[name], io.sources.shape.vocabulary
    unembedded = {token: n for token, n in tokenizer.get_added_vocab().items() if n >= rows}
    if name == ANSWERS_TASK:
        for question in read_questions(files[0], warn=True):
            if unembedded:
                check_embedded(tokenizer, tokenizer(question.text).input_ids, rows, files[0])
        return
    load_task(name, io.sources.task_file(name))
    for path in files if unembedded else ():
        data = path.read_bytes()
        check_embedded(
            tokenizer, [n for t, n in unembedded.items() if t.encode() in data], rows, path
        )
