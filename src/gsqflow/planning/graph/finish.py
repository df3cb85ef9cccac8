"""The stages that export the model and score it."""

import math
from dataclasses import replace

from gsqflow.config.evaluation import REPLY_TOKENS, Server
from gsqflow.export.paths import EXPORT_FOLDERS, GGUF_FILE
from gsqflow.planning.cost.workload import GIB, Cost, Workload
from gsqflow.planning.graph.prepare import generation_cost
from gsqflow.planning.graph.result_files import EXPERTS_TABLE, LAYERS_TABLE, METRICS, SAMPLES
from gsqflow.planning.graph.settings import Calibration, GgufSettings, PackedLayers, Settings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, KeyedValues, Stage, never

MOST_SAMPLED_WEIGHTS = 2e9  # for the report's samples on a CPU, which hold the whole model
# A task's size is unknown before it is loaded. The largest of the preset have about these.
QUESTIONS, TOKENS_PER_QUESTION = 10_000, 500


def _scoring_cost(load: Workload) -> Cost:
    return load.scoring(load.config.eval.windows, load.config.eval.length)


SCORE = Stage(
    name="score",
    version=1,
    settings=PackedLayers,
    inputs=("packs", "tables", "tokens"),
    folders=LAYER_FOLDERS,
    cost=_scoring_cost,
)


class CompareSettings(PackedLayers):
    calibration: Calibration


def _compare_cost(load: Workload) -> Cost:
    return load.scoring(load.config.data.held_out, load.config.data.length)


COMPARE = replace(
    SCORE,
    name="compare",
    settings=CompareSettings,
    inputs=(*SCORE.inputs, "distill"),
    folders="compare",
    cost=_compare_cost,
)


class ExportSettings(PackedLayers):
    formats: list[str]
    extras: str  # the digest of the files that are copied
    trust_remote_code: bool = False
    gguf: GgufSettings
    target_size: int | None = None


def _export_cost(load: Workload) -> Cost:
    size = sum(load.sizes.export_bytes[name] for name in set(load.settings["formats"]))
    memory = max(load.table_bytes, 10 * load.head_weights) + 8 * load.held
    return Cost(memory=memory, traffic=2 * size, result_bytes=size)


EXPORT = Stage(
    name="export",
    version=1,
    settings=ExportSettings,
    inputs=("packs", "tables", "distill", "compare", "convert", "match"),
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
    replies: int = 0
    texts: list[str] = []  # the names of the further ones
    calibration: Calibration


def _evaluate_cost(load: Workload) -> Cost:
    sizes = [
        (each.windows, each.length) for each in (load.config.eval, *load.config.eval.named.values())
    ]
    length = max(own for _, own in sizes)
    scoring = load.scoring(math.ceil(sum(count * own for count, own in sizes) / length), length)
    least, held, missing = load.resident(0)
    is_small = load.on_gpu or load.sizes.model_weights <= MOST_SAMPLED_WEIGHTS
    replies = load.settings.get("replies", 0)
    if not (load.settings.get("samples", True) or replies) or missing or not is_small:
        return scoring
    if replies:
        writing = generation_cost(load, replies, REPLY_TOKENS)
        waiting = scoring.waiting_seconds + 2 * writing.waiting_seconds  # for both models
        scoring = replace(
            scoring, memory=max(scoring.memory, writing.memory), waiting_seconds=waiting
        )
    if not load.on_gpu:
        return replace(scoring, memory=max(scoring.memory, least + held))
    return replace(scoring, spare_memory=max(0, least + held - scoring.memory))


EVALUATE = Stage(
    name="evaluate",
    version=1,
    settings=EvaluateSettings,
    inputs=("export", "tokens", "texts"),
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
    answer_tokens: int = 0  # of the user's own questions; of `train`'s, with the question's
    chat: bool = False  # likewise


def _runs_here(values: KeyedValues) -> bool:
    return not values["server"]


def _task_cost(load: Workload) -> Cost:
    questions = load.settings["limit"] or QUESTIONS
    whole = (2 if load.on_gpu else 8) * load.sizes.model_weights + load.block_bytes
    return Cost(
        memory=whole + GIB if _runs_here(load.settings) else 0,
        host_memory=2 * load.sizes.table_weights,
        operations=2 * load.model_operations * TOKENS_PER_QUESTION * questions,
        traffic=load.sizes.base_model_bytes,
    )


TASK = Stage(
    name="task",
    version=1,
    settings=TaskSettings,
    inputs=("export", "examples"),
    folders="tasks/*/*",
    cost=_task_cost,
    uses_gpu=_runs_here,
    reads_text=True,
    to_save_memory="Serve the model, and name the server in `eval.server` and `eval.base_server`.",
)
