"""The stages that make llama-quantize's files of the same model, and score them."""

from dataclasses import replace

from gsqflow.evaluation import stock_files
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage

IMPORTANCE = "imatrix.gguf"
# As many windows as our own Hessians take by default. More barely change a mean of squares.
LEAST_IMPORTANCE_WINDOWS = 128
KEPT_FILES = 2
SECONDS_PER_WEIGHT = 2e-7  # of llama-quantize on one thread, which is a rough guess


class OriginalSettings(Settings):
    """Those of a job that writes the original as a GGUF file."""

    name: str  # of the model
    extras: str  # the digest of its other files, of which some go into the header


class ImatrixSettings(OriginalSettings):
    sequences: int


def _imatrix_cost(load: Workload) -> Cost:
    length, original = load.config.data.length, load.sizes.base_model_bytes
    return Cost(
        # llama.cpp maps the file, and leaves on the host what doesn't fit a GPU.
        memory=load.table_bytes + load.block_bytes + 4 * length * load.shape.vocabulary,
        spare_memory=min(original, load.room(load.table_bytes + load.block_bytes)),
        host_memory=load.table_bytes + load.block_bytes,
        operations=load.model_operations * load.settings["sequences"] * length,
        traffic=3 * original,
        cache_bytes=original,
    )


IMATRIX = Stage(
    name="imatrix",
    version=1,
    settings=ImatrixSettings,
    inputs=("tokens", "convert", "match"),
    folders="imatrix",
    cost=_imatrix_cost,
    files=(IMPORTANCE,),
)


def _baseline_cost(load: Workload) -> Cost:
    scoring = load.scoring(load.config.eval.windows, load.config.eval.length)
    files, size = stock_files.MOST_FILES, load.sizes.export_bytes["gguf"]
    seconds = SECONDS_PER_WEIGHT * load.sizes.model_weights / (load.config.threads or 4)
    return replace(
        scoring,
        host_memory=scoring.host_memory + load.table_bytes,
        operations=files * scoring.operations,
        traffic=files * (scoring.traffic + load.sizes.base_model_bytes),
        waiting_seconds=files * seconds,
        result_bytes=KEPT_FILES * size,
        cache_bytes=load.sizes.base_model_bytes + (files - KEPT_FILES) * size,
    )


BASELINE = Stage(
    name="baseline",
    version=1,
    settings=OriginalSettings,
    inputs=("imatrix", "export", "tokens", "convert", "match"),
    folders="baseline",
    cost=_baseline_cost,
)

PROGRAMS = {IMATRIX.name: stock_files.IMATRIX, BASELINE.name: stock_files.QUANTIZE}
