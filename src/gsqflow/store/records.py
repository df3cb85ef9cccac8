"""result.json: what a result is, what it was made from, and how to tell that it is whole."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from gsqflow.errors import GsqflowError
from gsqflow.files import digest_of, file_digest, write_json
from gsqflow.planning.graph.job import Job
from gsqflow.store.layout import RECORD

FORMAT = 1
# What later jobs go by. The rest of a record only tells how the job went.
CHECKED_FIELDS = {"name", "stage", "layer", "key", "settings", "inputs", "files", "metrics"}
Stored = TypeVar("Stored", bound=BaseModel)


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError("leads out of its folder")
    return name


InnerPath = Annotated[str, AfterValidator(_inside)]  # of a file that a run may delete


class FileEntry(BaseModel):
    size: int
    sha256: str


class Usage(BaseModel):
    seconds: float
    loading_seconds: float  # the part spent building models and reading their weights
    peak_memory: int
    peak_gpu_memory: int
    device: str
    threads: int


class Record(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    format: int = FORMAT
    name: str
    stage: str
    layer: int | None
    key: str
    settings: dict[str, Any]
    inputs: dict[str, str]  # the digests of the results that were really used, by name
    files: dict[str, FileEntry]  # none for activations, whose chunks carry checksums
    metrics: dict[str, Any] = Field(alias="figures")
    warnings: list[str]
    usage: Usage
    attempt: int
    finished: str
    checksum: str | None = None  # older records have none
    # The digest of a result whose files were dropped, and which this one has made again. Another
    # device rounds otherwise, and that is no reason to retrain what was made from the first.
    stands_for: str | None = None

    def save(self, folder: Path) -> None:
        checksum = {"checksum": self.expected_checksum}
        write_json(folder / RECORD, self.model_dump(mode="json") | checksum)

    @property
    def expected_checksum(self) -> str:
        fields = CHECKED_FIELDS | ({"stands_for"} if self.stands_for else set())
        return digest_of(self.model_dump(mode="json", include=fields))

    @property
    def figures(self) -> dict[str, Any]:
        """The metrics, under the name that result.json and the Python API give them."""
        return self.metrics

    def is_made_from(self, job: Job, digests: Mapping[str, str]) -> bool:
        """Whether the job's inputs, which now have these digests by name, are the ones it read."""
        names = (
            up.name for up in job.depends if up.name in self.inputs or up.name not in job.unread
        )
        return all(name in digests and digests[name] == self.inputs.get(name) for name in names)

    @property
    def digest(self) -> str:
        files = {name: entry.sha256 for name, entry in self.files.items()}
        return self.stands_for or digest_of(files or [self.key, self.inputs])


def find_damage(folder: Path, files: dict[str, FileEntry], thorough: bool) -> str | None:
    """Name the first file that is missing or changed. Only `thorough` reads the files."""
    for name, entry in files.items():
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != entry.size:
            return f"{path} has {size} bytes, but {entry.size} were written"
        if thorough and file_digest(path) != entry.sha256:
            return f"{path} was altered after it was written"
    return None


def read_record(folder: Path) -> Record | None:
    """Return the folder's record, or None if it has none that is as it was written."""
    record = read_as(Record, folder / RECORD, FORMAT)
    return record if record and record.checksum in (None, record.expected_checksum) else None


def read_as(model: type[Stored], path: Path, newest: int) -> Stored | None:
    """Read one of our JSON files, unless it is missing or damaged."""
    try:
        return model.model_validate(read_versioned(path, newest))
    except ValidationError:
        return None


def read_versioned(path: Path, newest: int) -> dict[str, Any] | None:
    """Read one of our JSON files, refusing one from a later gsqflow before anything moves it."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return None
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        return None
    if values["format"] > newest:
        raise GsqflowError(
            f"{path} has format {values['format']}, and this gsqflow reads up to {newest}. "
            "Upgrade gsqflow."
        )
    return values
