"""manifest.json: the spec and the jobs of the latest attempt, and a list of all attempts."""

import json
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from gsqflow.errors import GsqflowError
from gsqflow.files import write_json
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store.layout import Layout
from gsqflow.store.migrations.manifests import Earlier, upgraded_manifest
from gsqflow.store.records import read_versioned

FORMAT = 5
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


class StoredJob(BaseModel):
    """A job without its settings, which refers to others by their names."""

    name: str
    stage: str
    version: int
    key: str
    layer: int | None = None
    shard: int | None = None
    phase: str | None = None
    # pydantic would deep-copy plain defaults, which slows down the start of every job.
    reads: dict[str, str] = Field(default_factory=dict)
    after: list[str] = Field(default_factory=list)
    depends: list[str] = Field(default_factory=list)
    unread: list[str] = Field(default_factory=list)
    seconds: float | None = None  # as projected when the attempt began

    @classmethod
    def of(cls, job: Job, seconds: float | None = None) -> Self:
        plain = ("name", "stage", "version", "key", "layer", "shard", "phase")
        return cls(
            **{name: getattr(job, name) for name in plain},
            reads={role: read.name for role, read in job.reads.items()},
            after=[earlier.name for earlier in job.after],
            depends=[earlier.name for earlier in job.depends],
            unread=sorted(job.unread),
            seconds=seconds,
        )

    def linked(self, jobs: Mapping[str, Job]) -> Job:
        """Return the job, with references to those among `jobs` and to no others."""
        return Job(
            **self.model_dump(include={"name", "version", "key", "layer", "shard", "phase"}),
            declaration=STAGES[self.stage],
            reads={role: jobs[name] for role, name in self.reads.items() if name in jobs},
            after=tuple(jobs[name] for name in self.after if name in jobs),
            depends=tuple(jobs[name] for name in self.depends if name in jobs),
            unread=frozenset(self.unread),
        )


class Manifest(Spec):
    format: int = FORMAT
    signature: str
    versions: dict[str, str]
    git_commit: str | None
    attempts: list[AttemptRecord] = Field(min_length=1)
    jobs: list[StoredJob]
    # Of a manifest of an earlier format, as it is read: what it says, and what can't be kept.
    earlier: Earlier | None = Field(None, exclude=True)
    notices: list[str] = Field([], exclude=True)

    @property
    def attempt(self) -> int:
        return self.attempts[-1].number

    def plan(self) -> Plan:
        """Return the jobs as they are stored, but for those of a stage that no longer exists."""
        jobs: dict[str, Job] = {}
        for stored in self.jobs:
            if stored.stage in STAGES:
                jobs[stored.name] = stored.linked(jobs)
        return Plan(self, jobs.values())

    def save(self, path: Path) -> None:
        jobs = [job.model_dump(exclude_defaults=True) for job in self.jobs]
        write_json(path, self.model_dump(mode="json", exclude={"jobs"}) | {"jobs": jobs})

    def end_attempt(self, layout: Layout, status: AttemptStatus) -> None:
        self.attempts[-1].status, self.attempts[-1].ended = status, now()
        self.save(layout.manifest)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_manifest(layout: Layout) -> Manifest | None:
    return read_manifest_file(layout.manifest)


def read_manifest_file(path: Path) -> Manifest | None:
    if (values := read_versioned(path, FORMAT)) is None:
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


def git_commit() -> str | None:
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
