"""Score the export or the original on an lm-eval task, the user's questions or `train`'s."""

import json
import math
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from itertools import islice
from typing import Any

import torch

from gsqflow.device import portions
from gsqflow.errors import GsqflowError
from gsqflow.evaluation import harness
from gsqflow.evaluation.questions import PLAIN_PROMPT, first_line, read_questions
from gsqflow.evaluation.replies import question_tokens
from gsqflow.evaluation.server import Client
from gsqflow.evaluation.server_checks import asking_of, check_task
from gsqflow.evaluation.tasks import ANSWERS_TASK
from gsqflow.log import logger
from gsqflow.methods.train.answering import replies
from gsqflow.methods.train.examples import read_examples
from gsqflow.methods.train.rows import Encoder
from gsqflow.models.generation import complete, fits_in_memory
from gsqflow.models.reasoning import Reasoning, read_reasoning
from gsqflow.planning.graph.result_files import ANSWERS, EXAMPLES
from gsqflow.planning.graph.tasks import TaskSettings
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: TaskSettings, io: JobIO) -> Metrics:
    tokenizer = io.tokenizer()
    scores = answer_scores if settings.task == ANSWERS_TASK else harness_scores
    scores = example_scores if "examples" in io.inputs else scores
    with subject(settings, io, tokenizer) as model:
        return {"scores": scores(settings, io, model, tokenizer)}


@contextmanager
def subject(settings: TaskSettings, io: JobIO, tokenizer: Any) -> Iterator[Any]:
    """Yield a client of the server once that has proved able, or else the whole model."""
    if settings.server:
        client = Client(io.sources.task_servers[settings.subject])
        with chdir(io.sources.workdir):
            file = io.sources.task_file(settings.task)
            asking = asking_of(settings.task, file, tokenizer, settings.chat)
        check_task(client, tokenizer, asking, settings.answer_tokens)
        yield client
        if client.unparsed:
            logger.warning(
                "%d answers count as wrong, since the server couldn't parse what the model wrote.",
                client.unparsed,
            )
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
    if isinstance(model, Client):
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
    reasoning = read_reasoning(io.sources.model)
    with (io.folder / ANSWERS).open("w", encoding="utf-8") as file:
        for number, question in enumerate(questions, 1):
            given = answer(model, tokenizer, question.text, settings, reasoning)
            right += (correct := question.is_answered_by(given))
            row = {
                "question": question.text,
                "answers": question.answers,
                "given": first_line(given),
            }
            print(json.dumps(row | {"correct": correct}), file=file)
            io.report(number, len(questions))
    return [accuracy_score(ANSWERS_TASK, "exact_match", right, len(questions))]


def example_scores(settings: TaskSettings, io: JobIO, model: Any, tokenizer: Any) -> list[Metrics]:
    path = io.inputs["examples"].folder / EXAMPLES["test"]
    examples = list(islice(read_examples(path), settings.limit))
    reasoning, length = read_reasoning(io.sources.model), settings.answer_tokens
    assert reasoning
    encoder, rows = Encoder(tokenizer, reasoning), list[Metrics]()
    size = portions(io.device).windows_per_pass(length)
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        written = replies(model, encoder, [example.question for example in batch], length)
        for example, given in zip(batch, written, strict=True):
            row = example.record() | {"given": given, "correct": example.is_answered_by(given)}
            rows.append(row | {"as_taught": example.is_followed_by(given, reasoning.dropped_steps)})
        io.report(len(rows), len(examples))
    (io.folder / ANSWERS).write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    columns = {"exact_match": "correct"}
    if reasoning.dropped_steps is not None and any(example.steps for example in examples):
        columns["exact_match_with_steps"] = "as_taught"
    return [
        accuracy_score(settings.task, metric, sum(row[column] for row in rows), len(rows))
        for metric, column in columns.items()
    ]


def accuracy_score(task: str, metric: str, right: int, count: int) -> Metrics:
    accuracy = right / count
    error = math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None
    return {"task": task, "metric": metric, "value": accuracy, "stderr": error, "questions": count}


def answer(
    model: Any, tokenizer: Any, question: str, settings: TaskSettings, reasoning: Reasoning | None
) -> str:
    if reasoning and not isinstance(model, Client):  # it writes any steps first
        (prompt_tokens,) = Encoder(tokenizer, reasoning).prompts([question])
        given = complete(model, tokenizer, prompt_tokens, settings.answer_tokens)
        return given.strip().rpartition("\n")[2]
    as_chat, limit = bool(tokenizer.chat_template and settings.chat), settings.answer_tokens
    if as_chat and isinstance(model, Client):
        return model.chat_answer(question, limit)
    plain = PLAIN_PROMPT.format(question)
    tokens = question_tokens(tokenizer, question) if as_chat else tokenizer(plain).input_ids
    if isinstance(model, Client):
        return model.answers([{"prompt": tokens, "max_tokens": limit, "temperature": 0}])[0]["text"]
    return complete(model, tokenizer, tokens, limit, stop="\n")
