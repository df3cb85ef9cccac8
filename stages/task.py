"""Score the export or the original on an lm-eval task, the user's questions or `train`'s."""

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
from gsqflow.evaluation.questions import PLAIN_PROMPT, first_line, read_questions
from gsqflow.evaluation.replies import question_tokens
from gsqflow.evaluation.server import reply
from gsqflow.evaluation.tasks import ANSWERS_TASK
from gsqflow.methods.train.answering import replies
from gsqflow.methods.train.examples import read_examples
from gsqflow.methods.train.rows import Encoder
from gsqflow.models.generation import complete, fits_in_memory
from gsqflow.models.reasoning import Reasoning, read_reasoning
from gsqflow.planning.graph.result_files import ANSWERS, EXAMPLES
from gsqflow.planning.graph.tasks import TaskSettings
from gsqflow.portions import PROFILES
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: TaskSettings, io: JobIO) -> Metrics:
    tokenizer = io.tokenizer()
    scores = answer_scores if settings.task == ANSWERS_TASK else harness_scores
    scores = example_scores if "examples" in io.inputs else scores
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
    size = max(1, PROFILES[io.device.type].tokens_per_pass // length)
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
    if reasoning and not isinstance(model, Server):  # it writes any steps first
        (prompt_tokens,) = Encoder(tokenizer, reasoning).prompts([question])
        given = complete(model, tokenizer, prompt_tokens, settings.answer_tokens)
        return given.strip().rpartition("\n")[2]
    as_chat, limit = bool(tokenizer.chat_template and settings.chat), settings.answer_tokens
    prompt = question if as_chat else PLAIN_PROMPT.format(question)
    if isinstance(model, Server):
        return reply(model, prompt, as_chat, limit)
    tokens = question_tokens(tokenizer, question) if as_chat else tokenizer(prompt).input_ids
    return complete(model, tokenizer, tokens, limit, stop="\n")
