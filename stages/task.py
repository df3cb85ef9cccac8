"""Score the export or the original on one of lm-eval's tasks, or on the user's questions."""

import json
import math
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from itertools import islice
from typing import Any

import torch

from gsqflow.config.evaluation import Server
from gsqflow.errors import GsqflowError
from gsqflow.evaluation import harness
from gsqflow.evaluation.questions import first_line, read_questions
from gsqflow.evaluation.server import reply
from gsqflow.evaluation.tasks import ANSWERS_TASK
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.generation import complete, fits_in_memory
from gsqflow.pipeline.result_files import ANSWERS
from gsqflow.pipeline.stages.finish import TaskSettings


@torch.no_grad()
def run(settings: TaskSettings, io: JobIO) -> Metrics:
    tokenizer = io.tokenizer()
    scores = answer_scores if settings.task == ANSWERS_TASK else harness_scores
    with subject(io, settings.server) as model:
        return {"scores": scores(settings, io, model, tokenizer)}


@contextmanager
def subject(io: JobIO, server: Server | None) -> Iterator[Any]:
    """Yield the server once it has answered, or else the whole model."""
    if server:
        reply(server, "a", as_chat=False, limit=1)
        yield server
        return
    model = io.exported_model() if "export" in io.inputs else io.model()
    if not fits_in_memory(model):
        raise GsqflowError(
            "Tasks need the whole model in memory, and it doesn't fit. Serve it, and "
            "name the server in eval.server or eval.base_server."
        )
    with model.runnable(resident=len(model.blocks)) as whole:
        yield whole


def harness_scores(settings: TaskSettings, io: JobIO, model: Any, tokenizer: Any) -> list[Metrics]:
    name, sources = settings.task, io.sources
    if isinstance(model, Server):
        positions, trust = sources.shape.positions, sources.trust_remote_code
        model = harness.served_model(model, sources.model, positions, trust)
    else:
        model = harness.local_model(model, tokenizer)
    with chdir(sources.workdir):  # where a task file's relative paths start
        file = sources.task_file(name)
        return harness.run_task(model, name, file, settings.few_shot, settings.limit)


def answer_scores(settings: TaskSettings, io: JobIO, model: Any, tokenizer: Any) -> list[Metrics]:
    (path,) = io.sources.task_files[ANSWERS_TASK]
    questions, right = list(islice(read_questions(path), settings.limit)), 0
    with (io.folder / ANSWERS).open("w", encoding="utf-8") as file:
        for number, question in enumerate(questions, 1):
            given = answer(model, tokenizer, question.text, settings)
            right += (correct := question.is_answered_by(given))
            row = {
                "question": question.text,
                "answers": question.answers,
                "given": first_line(given),
            }
            print(json.dumps(row | {"correct": correct}), file=file)
            io.report(number, len(questions))
    count, share = len(questions), right / len(questions)
    error = math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
    score = {"task": ANSWERS_TASK, "metric": "exact_match", "value": share}
    return [score | {"stderr": error, "questions": count}]


def answer(model: Any, tokenizer: Any, question: str, settings: TaskSettings) -> str:
    as_chat, limit = bool(tokenizer.chat_template and settings.chat), settings.answer_tokens
    prompt = question if as_chat else f"Question: {question}\nAnswer:"
    if isinstance(model, Server):
        return reply(model, prompt, as_chat, limit)
    if as_chat:
        turns = [{"role": "user", "content": question}]
        # Where a template knows that switch, the first line would otherwise be a thought.
        options = {"add_generation_prompt": True, "enable_thinking": False}
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, **options)
    tokens = tokenizer(prompt, add_special_tokens=not as_chat).input_ids
    return complete(model, tokenizer, tokens, limit, stop="\n")
