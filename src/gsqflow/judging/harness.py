"""Tasks of lm-evaluation-harness, which is an extra and so is imported late."""

import math
import os
from pathlib import Path
from typing import Any

from gsqflow.config.evaluation import Server
from gsqflow.errors import GsqflowError
from gsqflow.judging.server import KEY_VARIABLE, endpoint

BATCH = {"cpu": 4, "cuda": 16}


def load_task(name: str, file: Path | None) -> Any:
    """Return a task manager that has built the task once, which fetches its data."""
    from lm_eval.tasks import TaskManager

    # Indexing the built-in tasks takes long, and one of them might share a file's name.
    manager = TaskManager(
        include_path=str(file.parent) if file else None, include_defaults=not file
    )
    if name not in manager.all_tasks:
        raise GsqflowError(
            f"eval.tasks: lm-eval knows no task {name}. `lm-eval ls tasks` lists them."
        )
    try:
        manager.load([name])
    except Exception as error:  # of the task's own code, the data set's or the hub's
        reason = " ".join(str(error).split()[:40])
        raise GsqflowError(
            f"eval.tasks: {name} can't be loaded: {type(error).__name__}: {reason}"
        ) from error
    return manager


def local_model(model: Any, tokenizer: Any) -> Any:
    from lm_eval.models.huggingface import HFLM

    return HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=BATCH[model.device.type])


def served_model(server: Server, folder: Path, positions: int | None, trust: bool) -> Any:
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    return LocalCompletionsAPI(
        base_url=endpoint(server, "completions"),
        model=server.model,
        tokenizer=str(folder),
        tokenizer_backend="huggingface",
        trust_remote_code=trust,
        auth_token=os.environ.get(KEY_VARIABLE),
        batch_size=BATCH["cuda"],
        **({"max_length": positions} if positions else {}),
    )


def run_task(
    model: Any, manager: Any, name: str, few_shot: int | None, limit: int | None
) -> list[dict[str, Any]]:
    """Return a row for each metric, of the task and of any tasks within it."""
    from lm_eval import simple_evaluate

    outcome = simple_evaluate(
        model,
        tasks=[name],
        task_manager=manager,
        num_fewshot=few_shot,
        limit=limit,
        log_samples=False,
    )
    rows = []
    for task, values in outcome["results"].items():
        for key, value in values.items():
            metric, comma, kind = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                rows.append(
                    {
                        "task": task,
                        "metric": metric if kind == "none" else f"{metric} ({kind})",
                        "value": _number(value),
                        "stderr": _number(values.get(f"{metric}_stderr,{kind}")),
                        "questions": outcome["n-samples"].get(task, {}).get("effective"),
                    }
                )
    return rows


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
