"""manifest.json: the frozen spec of the latest attempt, and the history of all attempts."""

import json
import platform
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from gsqflow.errors import GsqflowError
from gsqflow.files import write_json
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store.layout import Layout
from gsqflow.store.migrations import upgraded_manifest
from gsqflow.store.records import read_versioned
from gsqflow.store.tickets import write_tickets
from gsqflow.store.worklist import Worklist

FORMAT = 4
PACKAGES = (
    "gsqflow",
    "torch",
    "transformers",
    "tokenizers",
    "compressed-tensors",
    "safetensors",
    "datasets",
    "numpy",
    "zarr",
    "snakemake",
)

AttemptStatus = Literal["running", "finished", "failed", "interrupted"]


class AttemptRecord(BaseModel):
    number: int
    status: AttemptStatus
    signature: str
    started: str
    ended: str | None = None
    host: str
    command: list[str]
    versions: dict[str, str]
    git_commit: str | None


class Manifest(Spec):
    format: int = FORMAT
    signature: str
    versions: dict[str, str]
    git_commit: str | None
    attempts: list[AttemptRecord] = Field(min_length=1)

    def save(self, layout: Layout) -> None:
        write_json(layout.manifest, self.model_dump(mode="json"))

    def end_attempt(self, layout: Layout, status: AttemptStatus) -> None:
        self.attempts[-1].status, self.attempts[-1].ended = status, now()
        self.save(layout)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_manifest(layout: Layout) -> Manifest | None:
    if (values := read_versioned(layout.manifest, FORMAT)) is None:
        return None
    try:
        return Manifest.model_validate(upgraded_manifest(values))
    except (ValueError, LookupError, TypeError):
        return None


def manifest_damage(layout: Layout) -> str | None:
    if layout.manifest.exists() and read_manifest(layout) is None:
        return (
            f"{layout.manifest} is damaged. A run writes it anew from the config and the results."
        )
    return None


def require_manifest(layout: Layout) -> Manifest:
    manifest = read_manifest(layout)
    if manifest is None:
        raise GsqflowError(
            f"{layout.manifest} is missing or damaged. A run of its config writes it anew."
        )
    return manifest


def next_attempt(layout: Layout) -> int:
    manifest = read_manifest(layout)
    return manifest.attempts[-1].number + 1 if manifest else 1


def begin_attempt(work: Worklist, number: int) -> Manifest:
    """Write all that the pending jobs need in order to start."""
    plan, layout = work.plan, work.layout
    write_tickets(layout, work.pending)
    previous = read_manifest(layout)
    if previous is None and layout.manifest.exists():
        work.results.leave_over(layout.manifest)
    attempts = previous.attempts if previous else []
    for attempt in attempts:
        if attempt.status == "running":
            attempt.status = "interrupted"
    versions = {"python": platform.python_version()} | {n: metadata.version(n) for n in PACKAGES}
    commit = _git_commit()
    attempt = AttemptRecord(
        number=number,
        status="running",
        signature=plan.signature,
        started=now(),
        host=platform.node(),
        command=sys.argv,
        versions=versions,
        git_commit=commit,
    )
    manifest = Manifest(
        **dict(plan.spec),
        signature=plan.signature,
        versions=versions,
        git_commit=commit,
        attempts=[*attempts, attempt],
    )
    manifest.save(layout)
    return manifest


def _git_commit() -> str | None:
    """Return gsqflow's commit: that of its checkout, or the one it was installed from."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            described = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        except FileNotFoundError:
            return None
        return described.stdout.strip() or None
    origin = json.loads(metadata.distribution("gsqflow").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
