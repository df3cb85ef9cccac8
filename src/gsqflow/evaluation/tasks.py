"""The tasks that `eval` names, and the local files that decide each."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gsqflow.config.evaluation import Eval, Server
from gsqflow.config.values import Section
from gsqflow.config.yaml_files import read_yaml
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.questions import read_questions

ANSWERS_TASK = "answers"
PRESETS = {"standard": ("arc_easy", "arc_challenge", "hellaswag", "piqa", "winogrande", "gsm8k")}
NAME = r"\w[\w.-]*"
SUBJECTS = ORIGINAL, QUANTIZED = ("original", "quantized")


class ServedTasks(Section):
    """What decides whether the servers can do the tasks."""

    servers: dict[str, Server]  # by subject
    chat: bool
    answer_tokens: int
    only_gguf: bool  # whether there is no other export to serve


def served_tasks(settings: Eval, only_gguf: bool) -> ServedTasks | None:
    if not (servers := servers_of(settings)):
        return None
    asking = settings.model_dump(include={"chat", "answer_tokens"})
    return ServedTasks(**asking, servers=servers, only_gguf=only_gguf)


def servers_of(settings: Eval) -> dict[str, Server]:
    """Return the server of each subject that has one."""
    named = {ORIGINAL: settings.base_server, QUANTIZED: settings.server}
    return {subject: server for subject, server in named.items() if server}


def find_tasks(settings: Eval) -> dict[str, list[str]]:
    """Return each task's files, its definition first. A built-in task has none."""
    tasks: dict[str, list[str]] = {}
    for entry in (name for listed in settings.tasks for name in PRESETS.get(listed, [listed])):
        name, files = _from_file(entry) if entry.endswith((".yaml", ".yml")) else (entry, [])
        if not re.fullmatch(NAME, name, re.ASCII) or name == ANSWERS_TASK:
            raise GsqflowError(
                f"eval.tasks: `{name}` can't be a task's name, which takes letters, digits, `.`, "
                f"`_` and `-`, and isn't `{ANSWERS_TASK}`. A task's file ends in .yaml."
            )
        if tasks.setdefault(name, files) != files:
            raise GsqflowError(f"eval.tasks: two tasks are called {name}.")
    if settings.answers:
        for _ in read_questions(Path(settings.answers)):
            pass  # finds a bad line now
        tasks[ANSWERS_TASK] = [settings.answers]
    return tasks


def _from_file(entry: str) -> tuple[str, list[str]]:
    path = Path(entry)
    if path.suffix != ".yaml":
        raise GsqflowError(f"eval.tasks: lm-eval reads only files that end in .yaml, not {path}.")
    values = read_yaml(path, any_tags=True)
    name = "group" not in values and values.get("task")
    if not isinstance(name, str):
        raise GsqflowError(
            f"eval.tasks: {path} needs a line `task: NAME`. For a group, list its tasks."
        )
    data: list[str] = []
    settings = values.get("dataset_kwargs")
    for pattern in _leaves(settings.get("data_files") if isinstance(settings, dict) else None):
        matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (may be absolute)
        if not matches and "://" not in pattern and "/" not in values.get("dataset_path", ""):
            raise GsqflowError(
                f"eval.tasks: {path} names {Path(pattern).absolute()}, which isn't there."
            )
        data += (match for match in matches if Path(match).is_file())
    return name, [entry, *dict.fromkeys(data)]


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif value:
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
