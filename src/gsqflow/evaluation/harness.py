"""Tasks of lm-evaluation-harness, which is an extra and so is imported late."""

import math
import os
from pathlib import Path
from typing import Any

import torch

from gsqflow.config.evaluation import Server
from gsqflow.device import inference_type
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.server import KEY_VARIABLE, endpoint

BATCH = 4  # lm-eval's `auto` tries the model's whole context, and so settles on 1
REQUEST_BATCH = 16


def load_task(name: str, file: Path | None) -> tuple[Any, list[Any]]:
    """Return a task manager, and what it builds for the task. That fetches the task's data."""
    from lm_eval.tasks import TaskManager

    # A file is loaded alone, or another one with its task's name might take its place.
    manager = TaskManager(include_defaults=not file)
    if not file and name not in manager.all_tasks:
        raise GsqflowError(
            f"eval.tasks: lm-eval knows no task {name}. `lm-eval ls tasks` lists them."
        )
    try:
        manager.load(wanted := [str(file or name)])
    except Exception as error:  # of the task's own code, the data set's or the hub's
        reason = " ".join(str(error).split()[:40])
        raise GsqflowError(
            f"eval.tasks: {name} can't be loaded: {type(error).__name__}: {reason}"
        ) from error
    return manager, wanted


def local_model(model: Any, tokenizer: Any) -> Any:
    from lm_eval.models.huggingface import HFLM

    # lm-eval sets autocast itself, in place of ours.
    half = {"mixed_precision_dtype": "bfloat16", "softmax_dtype": "float32"}
    precision: dict[str, Any] = half if inference_type(model.device) == torch.bfloat16 else {}
    return HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=BATCH, **precision)


def served_model(server: Server, folder: Path, positions: int | None, trust: bool) -> Any:
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    return LocalCompletionsAPI(
        base_url=endpoint(server, "completions"),
        model=server.model,
        tokenizer=str(folder),
        tokenizer_backend="huggingface",
        trust_remote_code=trust,
        add_bos_token=True,  # which means whatever the tokenizer adds, as for a local model
        auth_token=os.environ.get(KEY_VARIABLE),
        batch_size=REQUEST_BATCH,
        **({"max_length": positions} if positions else {}),
    )


def run_task(
    model: Any, name: str, file: Path | None, few_shot: int | None, limit: int | None
) -> list[dict[str, Any]]:
    """Return a row for each metric, of the task and of any tasks within it."""
    from lm_eval import simple_evaluate

    manager, wanted = load_task(name, file)
    outcome = simple_evaluate(
        model,
        tasks=wanted,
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
