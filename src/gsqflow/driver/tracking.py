"""Weights & Biases. The run's own process logs each result, so compute nodes need no network."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gsqflow.display import warn
from gsqflow.files import write_json
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.planning.resolve.spec import Spec
from gsqflow.report.recipe import hub_sources, recipe_values
from gsqflow.store.metrics import loss_curves
from gsqflow.store.records import Record
from gsqflow.store.worklist import Worklist

FORMAT = 1
# The client would add the host, the command line, the code, the packages and what is printed.
NOTHING_OF_THIS_MACHINE: dict[str, Any] = {
    **dict.fromkeys(("host", "username", "docker"), ""),
    **dict.fromkeys(("disable_code", "disable_git", "sagemaker_disable"), True),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "program": "gsqflow",
    "console": "off",
}
UPLOAD_SECONDS = 120  # at a run's end. By default it would wait for ever for a lost network


class Tracker:
    def __init__(self, work: Worklist) -> None:
        self._work, self._settings = work, work.plan.config.wandb
        self._path = work.layout.tracking / "run.json"
        self._run: Any = None
        self._state: dict[str, Any] = {}

    def start(self) -> None:
        """Take up the output's one run, and log whatever was finished without being logged."""
        if not self._settings.project:
            return
        with self._never_failing():
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # which sends tracebacks, with paths
            import wandb

            settings = self._settings
            place = settings.model_dump(exclude={"name"})
            self._state = json.loads(self._path.read_text()) if self._path.exists() else {}
            if self._state.get("place") != place:
                self._state = {
                    "format": FORMAT,
                    "id": secrets.token_hex(8),
                    "place": place,
                    "logged": {},
                }
                write_json(self._path, self._state)
            self._run = wandb.init(
                entity=settings.entity,
                project=settings.project,
                name=settings.name or self._work.layout.root.name,
                mode=settings.mode,
                id=self._state["id"],
                resume="allow",
                reinit="create_new",  # a sweep has a run for each variant
                dir=self._work.layout.root,
                settings=wandb.Settings(
                    silent=True, finish_timeout=UPLOAD_SECONDS, **NOTHING_OF_THIS_MACHINE
                ),
            )
            self._run.config.update(_public_config(self._work.plan.spec), allow_val_change=True)
            self._run.define_metric("layer/*", step_metric="layer")
        for job, record in self._work.finished.items():
            self.log(job, record)

    def log(self, job: Job, record: Record) -> None:
        if self._run is None or job.makes_activations:
            return
        if self._state["logged"].get(job.name) == (mark := f"{job.key} {record.digest}"):
            return
        with self._never_failing():
            if LOSSES in record.files:
                self._run.define_metric(f"{job.name}/loss", step_metric=f"{job.name}/step")
                losses = loss_curves(self._work.layout.folder(job))["training_loss"]
                for step, loss in enumerate(losses.tolist(), 1):
                    self._run.log({f"{job.name}/step": step, f"{job.name}/loss": loss})
            self._run.log(_metrics(job, record))
            self._state["logged"][job.name] = mark
            write_json(self._path, self._state, durable=False)

    def finish(self, succeeded: bool) -> None:
        if self._run is not None:
            with self._never_failing():
                self._run.finish(exit_code=int(not succeeded))

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, it must not cost the run
            self._run = None
            warn(f"Weights & Biases failed, so the next run will log what this one misses: {error}")


def _public_config(spec: Spec) -> dict[str, Any]:
    """Return what a model card would state, and the model if it is the hub's."""
    model = {"model": spec.config.model, "revision": spec.model.revision}
    return (model if spec.model.revision else {}) | recipe_values(spec.config, hub_sources(spec))


def _metrics(job: Job, record: Record) -> dict[str, Any]:
    scores = {
        f"{row['task']}/{row['metric']}": row["value"] for row in record.metrics.get("scores", ())
    }
    metrics = record.metrics | scores | {"seconds": record.usage.seconds}
    prefix = job.name if job.layer is None else f"layer/{job.name.rpartition('/')[2]}"
    numbers = {f"{prefix}/{k}": v for k, v in metrics.items() if isinstance(v, int | float)}
    return numbers | ({} if job.layer is None else {"layer": job.layer})
