"""Every path inside an output folder."""

import re
from pathlib import Path

from gsqflow.config.variants import FOLDER as VARIANTS
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.stage import ROUTED_TOKENS

RECORD, REPORT, CARD = "result.json", "report.html", "README.md"
SWEEP_MARK = ".sweep"  # in the folder of a sweep's variants
_KEYED_NAME = re.compile(r"\.?[\w.-]+-[0-9a-f]{16}(-replaced(-\d+)?|\.safetensors(\.partial)?)?")


def keyed_entries(folder: Path) -> list[Path]:
    """Return the entries that are named after a job's key. Any others are the user's."""
    return sorted(path for path in folder.glob("*") if _KEYED_NAME.fullmatch(path.name))


def is_sweep(root: Path) -> bool:
    return (root / VARIANTS / SWEEP_MARK).exists()


def result_patterns() -> set[str]:
    """Return globs for the folders of all results, whatever config they are of."""
    return {stage.folders for stage in STAGES.values() if not stage.makes_activations}


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"
        self.activations = root / "activations"
        self.superseded = root / "superseded"
        self.leftovers = root / "leftovers"
        self.release = root / "release"
        self.tracking = root / "wandb"
        self.work = root / ".work"
        self.manifest_copies = self.work / "manifests"
        self.published_ledger = self.work / "published.json"
        self.release_ledger = self.work / "release.json"
        self.choice = self.work / "quantize.json"  # what that command chose by itself
        self.publishing = self.work / "publishing"  # holds files while they are being swapped
        self.tickets = self.work / "tickets"
        self.run_lock = self.work / "locks" / "run"
        # The folders in which only a key says whether an entry is still of use.
        self.disposable = self.superseded, self.work / "scratch", self.work / "checkpoints"

    @property
    def reserved_names(self) -> set[str]:
        """The names at the top level whose contents a run may move or delete."""
        published = {name for stage in STAGES.values() for name in stage.published}
        results = {pattern.split("/")[0] for pattern in result_patterns()}
        others = self.activations, self.superseded, self.manifest, self.release
        return published | results | {path.name for path in others} | {REPORT}

    @property
    def variant(self) -> str | None:
        """The name of this output within a sweep, if it is part of one."""
        root = self.root.absolute()
        in_sweep = root.parent.name == VARIANTS and is_sweep(root.parents[1])
        return root.name if in_sweep else None

    @property
    def shared(self) -> "Layout":
        """The layout whose locks all outputs of a sweep go by."""
        return Layout(self.root.absolute().parents[1]) if self.variant else self

    def siblings(self) -> list["Layout"]:
        folders = sorted(self.root.absolute().parent.iterdir()) if self.variant else []
        return [Layout(path) for path in folders if path.is_dir() and path.name != self.variant]

    def folder(self, job: Job) -> Path:
        if job.makes_activations:
            kind = "-routed" if job.declaration.output == ROUTED_TOKENS else ""
            return self.activations / f"{job.feeds_layer:03d}{kind}-{job.key}"
        return self.root / job.name

    def stamp(self, job: Job) -> Path:
        """The job's one declared output. Snakemake may delete it, so it holds nothing dear."""
        return self.folder(job) if job.makes_activations else self.folder(job) / f"{job.key}.done"

    def superseded_path(self, name: str, key: str) -> Path:
        return self.superseded / f"{flat_name(name)}-{key}"

    def replaced(self, name: str, key: str) -> Path:
        """Where a result goes that must never be brought back."""
        return self.superseded_path(name, f"{key}-replaced")

    def scratch(self, job: Job) -> Path:
        return self.work / "scratch" / f"{flat_name(job.name)}-{job.key}"

    def checkpoints(self, job: Job) -> tuple[Path, Path]:
        """The job's checkpoint, and the folder for the parts that several processes save."""
        folder, name = self.work / "checkpoints", flat_name(job.name)
        return folder / f"{name}-{job.key}.safetensors", folder / f"{name}-parts-{job.key}"

    def manifest_copy(self, attempt: int) -> Path:
        return self.manifest_copies / f"{attempt}.json"

    def ticket(self, key: str) -> Path:
        return self.tickets / f"{key}.json"

    def lock(self, name: str) -> Path:
        return self.work / "locks" / flat_name(name)

    def attempt_mark(self, attempt: int) -> Path:
        return self.work / "attempts" / str(attempt)

    def log(self, job: Job) -> Path:
        return self.root / "logs" / f"{job.name}.log"

    def status(self, job: Job) -> Path:
        return self.root / "logs" / f"{job.name}.json"


def flat_name(name: str) -> str:
    return name.replace("/", "-")
