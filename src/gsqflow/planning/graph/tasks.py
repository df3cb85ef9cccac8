"""The stage that scores the export and the original on a task, or on the user's questions."""

from gsqflow.config.evaluation import Server
from gsqflow.config.text import TRAIN_EXAMPLES
from gsqflow.evaluation.tasks import ANSWERS_TASK, ORIGINAL, SUBJECTS, servers_of
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.planning.resolve.spec import Spec


class TaskSettings(Settings):
    task: str
    subject: str
    files: list[str]  # digests
    model: list[str]  # likewise
    server: Server | None  # without `api_key_env`, which changes no score
    limit: int | None
    few_shot: int | None = None  # of an lm-eval task
    answer_tokens: int = 0  # of the user's own questions; of `train`'s, with the question's
    chat: bool = False  # likewise


TASK = Stage(
    name="task",
    runs_apart=True,
    version=2,
    mended="servers, and questions with lists, fractions or an instruction, were misread",
    settings=TaskSettings,
    inputs=("export", "examples"),
    job_names="tasks/*/*",
    uses_gpu=lambda settings: not settings.server,
    reads_text=True,
)


def task_jobs(spec: Spec, export: Job, evaluate: Job, examples: Job | None) -> list[Job]:
    """The original's keys hold nothing of the quantization, so it is scored once."""
    tasks = [_task_settings(spec, task, subject) for task in spec.tasks for subject in SUBJECTS]
    if examples:
        tasks += [_example_settings(spec, examples, subject) for subject in SUBJECTS]
    jobs = []
    for settings in tasks:
        reads = {"examples": examples} if examples and settings.task == TRAIN_EXAMPLES else {}
        reads |= {} if settings.subject == ORIGINAL else {"export": export}
        name = f"tasks/{settings.subject}/{settings.task}"
        # It fails if its server isn't up or the model doesn't fit, so all else comes first.
        jobs.append(make_job(TASK, settings, name=name, reads=reads, after=(evaluate,)))
    return jobs


def _task_settings(spec: Spec, task: str, subject: str) -> TaskSettings:
    judging = spec.config.eval
    server = servers_of(judging).get(subject)
    keys = {"limit", "answer_tokens", "chat"} if task == ANSWERS_TASK else {"limit", "few_shot"}
    return TaskSettings(
        **judging.model_dump(include=keys),
        task=task,
        subject=subject,
        files=list(map(spec.digest_of_file, spec.tasks[task])),
        model=[spec.model.digest, spec.model.extras_digest],
        server=server.model_copy(update={"api_key_env": None}) if server else None,
    )


def _example_settings(spec: Spec, examples: Job, subject: str) -> TaskSettings:
    """Return those of answering the examples that training never saw."""
    most = examples.settings.test
    return TaskSettings(
        task=TRAIN_EXAMPLES,
        subject=subject,
        files=[],
        model=[spec.model.digest],
        server=None,
        limit=min(spec.config.eval.limit or most, most),
        answer_tokens=examples.settings.length,
    )
