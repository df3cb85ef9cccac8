"""The stages that export the model and score it."""

from dataclasses import replace

from gsqflow.config.evaluation import Server
from gsqflow.export.paths import EXPORT_FOLDERS, GGUF_FILE
from gsqflow.pipeline.result_files import EXPERTS_TABLE, LAYERS_TABLE, METRICS, SAMPLES
from gsqflow.pipeline.settings import Calibration, GgufSettings, PackedLayers, Settings
from gsqflow.pipeline.stage import LAYER_FOLDERS, KeyedValues, Stage, never
from gsqflow.pipeline.workload import GIB, Cost, Workload

MOST_SAMPLED_WEIGHTS = 2e9  # for the report's samples on a CPU, which hold the whole model
# A task's size is unknown before it is loaded. The largest of the preset have about these.
QUESTIONS, TOKENS_PER_QUESTION = 10_000, 500

SCORE = Stage(
    name="score",
    version=1,
    settings=PackedLayers,
    inputs=("packs", "tables", "tokens"),
    folders=LAYER_FOLDERS,
    cost=Workload.scoring,
)


class CompareSettings(PackedLayers):
    calibration: Calibration


COMPARE = replace(SCORE, name="compare", settings=CompareSettings, folders="compare")


class ExportSettings(PackedLayers):
    formats: list[str]
    extras: str  # the digest of the files that are copied
    trust_remote_code: bool = False
    gguf: GgufSettings
    target_size: int | None = None


def _export_cost(load: Workload) -> Cost:
    size = sum(load.sizes.export_bytes[name] for name in set(load.settings["formats"]))
    memory = 2 * (load.block_bytes + load.table_bytes)
    return Cost(memory=memory, traffic=4 * size, result_bytes=size)


EXPORT = Stage(
    name="export",
    version=1,
    settings=ExportSettings,
    inputs=("packs", "tables", "distill", "compare"),
    folders="export",
    cost=_export_cost,
    files=(LAYERS_TABLE,),
    published=(*EXPORT_FOLDERS.values(), GGUF_FILE, LAYERS_TABLE, EXPERTS_TABLE),
    uses_gpu=never,
)


class EvaluateSettings(Settings):
    text: str  # its name, which metrics.json states
    prompts: list[str] = []
    samples: bool = True


def _evaluate_cost(load: Workload) -> Cost:
    scoring, weights = load.scoring(), load.sizes.model_weights
    holds_model = load.settings.get("samples", True) and weights <= MOST_SAMPLED_WEIGHTS
    return replace(scoring, memory=scoring.memory + 8 * weights * holds_model)


EVALUATE = Stage(
    name="evaluate",
    version=1,
    settings=EvaluateSettings,
    inputs=("export", "tokens"),
    folders="evaluate",
    cost=_evaluate_cost,
    files=(METRICS, SAMPLES),
    published=(METRICS,),
)


class TaskSettings(Settings):
    task: str
    subject: str
    files: list[str]  # digests
    model: list[str]  # likewise
    server: Server | None
    limit: int | None
    few_shot: int | None = None  # of an lm-eval task
    answer_tokens: int = 0  # of the user's own questions
    chat: bool = False  # likewise


def _runs_here(values: KeyedValues) -> bool:
    return not values["server"]


def _task_cost(load: Workload) -> Cost:
    weights, questions = load.sizes.model_weights, load.settings["limit"] or QUESTIONS
    return Cost(
        memory=8 * weights + GIB if _runs_here(load.settings) else 0,
        host_memory=load.generating_host_bytes,
        operations=8 * weights * TOKENS_PER_QUESTION * questions,
        traffic=4 * load.sizes.base_model_bytes,
    )


TASK = Stage(
    name="task",
    version=1,
    settings=TaskSettings,
    inputs=("export",),
    folders="tasks/*/*",
    cost=_task_cost,
    uses_gpu=_runs_here,
    reads_text=True,
)
