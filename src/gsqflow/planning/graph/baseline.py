"""The stages that make llama-quantize's files of the same model, and score them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from gsqflow.evaluation import stock_files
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
    settings=ImatrixSettings,
    inputs=("tokens", "convert", "match"),
    files=(IMPORTANCE,),
)


BASELINE = Stage(
    name="baseline",
    settings=OriginalSettings,
    inputs=("imatrix", "export", "tokens", "convert", "match"),
)

PROGRAMS = {IMATRIX.name: stock_files.IMATRIX, BASELINE.name: stock_files.QUANTIZE}


def baseline_jobs(
    spec: Spec, tokens: Mapping[str, Job], base: dict[str, Job], export: Job, evaluate: Job
) -> list[Job]:
    """They wait for our own scores, which a failure of another tool must not hold up."""
    config = spec.config
    if not config.baseline:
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
