"""Tasks of lm-evaluation-harness, which is an extra and so is imported late."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from gsqflow.device import inference_type
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.server import Client

BATCH = 4  # lm-eval's `auto` tries the model's whole context, and so settles on 1
REQUEST_BATCH = 64


def load_task(name: str, file: Path | None) -> tuple[Any, list[Any]]:
    """Return a task manager, and the task with any within it. That fetches their data."""
    from lm_eval.tasks import TaskManager

    # A file is loaded alone, or another one with its task's name might take its place.
    manager = TaskManager(include_defaults=not file)
    if not file and name not in manager.all_tasks:
        raise GsqflowError(
            f"eval.tasks: lm-eval knows no task {name}. `lm-eval ls tasks` lists them."
        )
    try:
        loaded = manager.load([str(file or name)])
    except Exception as error:  # of the task's own code, the data set's or the hub's
        reason = " ".join(str(error).split()[:40])
        raise GsqflowError(
            f"eval.tasks: {name} can't be loaded: {type(error).__name__}: {reason}"
        ) from error
    return manager, list(loaded["tasks"].values())


def needs_prompt_logprobs(name: str, file: Path | None) -> bool:
    """Whether the task scores given text, as multiple choice does, and doesn't only generate."""
    return any(task.OUTPUT_TYPE != "generate_until" for task in load_task(name, file)[1])


def local_model(model: Any, tokenizer: Any) -> Any:
    from lm_eval.models.huggingface import HFLM

    # lm-eval sets autocast itself, in place of ours.
    half = {"mixed_precision_dtype": "bfloat16", "softmax_dtype": "float32"}
    precision: dict[str, Any] = half if inference_type(model.device) == torch.bfloat16 else {}
    return HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=BATCH, **precision)


def served_model(client: Client, folder: Path, positions: int | None, trust: bool) -> Any:
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    class Served(LocalCompletionsAPI):
        def model_call(
            self, messages: list[list[int]], *, generate: bool, gen_kwargs: Any = None
        ) -> dict[str, Any]:
            """Ask through our client. lm-eval's sends OPENAI_API_KEY and .netrc's to any server."""
            bodies = [
                self._create_payload(tokens, generate, deepcopy(gen_kwargs), eos=self.eos_string)
                for tokens in messages
            ]
            choices = client.answers(bodies)
            return {"choices": [choice | {"index": n} for n, choice in enumerate(choices)]}

    return Served(
        model=client.server.model,
        tokenizer=str(folder),
        tokenizer_backend="huggingface",
        trust_remote_code=trust,
        add_bos_token=True,  # which means whatever the tokenizer adds, as for a local model
        batch_size=REQUEST_BATCH,
        max_retries=1,  # the client has tried again already
        **({"max_length": positions} if positions else {}),
    )


def run_task(
    model: Any, name: str, file: Path | None, few_shot: int | None, limit: int | None
) -> list[dict[str, Any]]:
    """Return a row for each metric, of the task and of any tasks within it."""
    from lm_eval import simple_evaluate

    manager, _ = load_task(name, file)
    outcome = simple_evaluate(
        model,
        tasks=[str(file or name)],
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
