"""The stages that score other GGUF files of the model: the user's, and llama-quantize's."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from gsqflow.config.schema import STOCK_TOOL, split_of
from gsqflow.evaluation import stock_files
from gsqflow.files import digest_of
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.planning.resolve.spec import Spec

IMPORTANCE = "imatrix.gguf"
# As many windows as our own Hessians take by default. More barely change a mean of squares.
LEAST_IMPORTANCE_WINDOWS = 128
KEPT_FILES = 2


class OriginalSettings(Settings):
    """Those of a job that writes the original as a GGUF file."""

    name: str  # of the model
    extras: str  # the digest of its other files, of which some go into the header


class ImatrixSettings(OriginalSettings):
    sequences: int


IMATRIX = Stage(
    name="imatrix",
    runs_apart=True,
    settings=ImatrixSettings,
    inputs=("tokens", "convert", "match"),
    files=(IMPORTANCE,),
)


BASELINE = Stage(
    name="baseline",
    runs_apart=True,
    settings=OriginalSettings,
    inputs=("imatrix", "export", "tokens", "convert", "match"),
)


class FileSettings(Settings):
    file: str  # its name
    digests: list[str]  # of its parts
    model: str
    texts: list[str]  # the names of the further ones


BASELINE_FILE = Stage(
    name="baseline_file",
    runs_apart=True,
    settings=FileSettings,
    inputs=("tokens", "texts", "convert", "match"),
    job_names="baseline_files/*",
)

PROGRAMS = {IMATRIX.name: stock_files.IMATRIX, BASELINE.name: stock_files.QUANTIZE}


def file_job_name(name: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", name.removesuffix(".gguf"))[-60:].strip("-")
    return f"baseline_files/{readable}-{digest_of(name)[:6]}"


def file_jobs(spec: Spec, tokens: Mapping[str, Job], base: dict[str, Job]) -> list[Job]:
    """They need nothing of the quantization, so `gsqflow compare` runs them alone."""
    texts = {f"texts/{name}": tokens[split_of(name)] for name in spec.config.eval.texts}
    reads = {"tokens": tokens["evaluation"]} | texts | base
    jobs = []
    for name, parts in spec.baseline_files.items():
        settings = FileSettings(
            file=name,
            digests=list(map(spec.digest_of_file, parts)),
            model=spec.model.digest,
            texts=list(spec.config.eval.texts),
        )
        jobs.append(make_job(BASELINE_FILE, settings, name=file_job_name(name), reads=reads))
    return jobs


def baseline_jobs(
    spec: Spec, tokens: Mapping[str, Job], base: dict[str, Job], export: Job, evaluate: Job
) -> list[Job]:
    """They wait for our own scores, which a failure of another tool must not hold up."""
    config = spec.config
    if STOCK_TOOL not in config.baselines:
        return []
    original = OriginalSettings(name=Path(config.model).name, extras=spec.model.extras_digest)
    most = max(LEAST_IMPORTANCE_WINDOWS, config.hessian.sequences)
    settings = ImatrixSettings(**dict(original), sequences=min(most, config.data.sequences))
    reads = {"tokens": tokens["calibration"]} | base
    imatrix = make_job(IMATRIX, settings, reads=reads, after=(evaluate,))
    reads = {"imatrix": imatrix, "export": export, "tokens": tokens["evaluation"]} | base
    return [imatrix, make_job(BASELINE, original, reads=reads, after=(evaluate,))]


def check_baseline_programs(pending: Iterable[Job]) -> None:
    """Only planning and running ask for them. A baseline that is finished needs none."""
    stock_files.check_programs([PROGRAMS[job.stage] for job in pending if job.stage in PROGRAMS])
