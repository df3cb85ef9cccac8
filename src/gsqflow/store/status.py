"""A job's live status: a small file beside its log, which works across a cluster too."""

from typing import Literal

from pydantic import BaseModel

from gsqflow.files import write_json
from gsqflow.planning.graph.job import Job
from gsqflow.store.layout import Layout
from gsqflow.store.records import Usage, read_as

FORMAT = 1


class JobStatus(BaseModel):
    format: int = FORMAT
    key: str
    attempt: int
    # "unchanged": its inputs were recomputed to the same bytes, so its result still stands.
    state: Literal["running", "finished", "unchanged", "failed", "stopped"] = "running"
    done: int = 0
    total: int = 0
    loss: float | None = None
    seconds_left: float | None = None
    error: str | None = None
    warnings: list[str] = []
    usage: Usage | None = None
    shared: bool = False  # whether another variant computed the result

    @property
    def succeeded(self) -> bool:
        return self.state in ("finished", "unchanged")

    def describe(self) -> str:
        if self.state != "running" or not self.total:
            return self.state
        if self.loss is None:
            return f"{self.done / self.total:.0%}"
        return f"step {self.done} of {self.total}, loss {self.loss:.4g}"

    def save(self, layout: Layout, job: Job) -> None:
        write_json(layout.status(job), self.model_dump(mode="json"), durable=False)


def read_status(layout: Layout, job: Job) -> JobStatus | None:
    """Return the job's status from the last attempt that started it."""
    try:
        status = read_as(JobStatus, layout.status(job), FORMAT)
    except OSError:
        return None
    return status if status and status.key == job.key else None
