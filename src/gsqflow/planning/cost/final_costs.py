"""What it costs to export the model, to score it, and to compare it with llama-quantize's."""

import math
from dataclasses import replace

from gsqflow.config.evaluation import REPLY_TOKENS
from gsqflow.evaluation import stock_files
from gsqflow.export.declarations import GGUF
from gsqflow.planning.cost.text_costs import generation_cost
from gsqflow.planning.cost.workload import GIB, Cost, Workload
from gsqflow.planning.graph.baseline import KEPT_FILES

MOST_SAMPLED_WEIGHTS = 2e9  # for the report's samples on a CPU, which hold the whole model
# A task's size is unknown before it is loaded. The largest of the preset have about these.
QUESTIONS, TOKENS_PER_QUESTION = 10_000, 500
SECONDS_PER_WEIGHT = 2e-7  # of llama-quantize on one thread, which is a rough guess


def scoring_cost(load: Workload) -> Cost:
    return load.scoring(load.config.eval.windows, load.config.eval.length)


def compare_cost(load: Workload) -> Cost:
    return load.scoring(load.config.data.held_out, load.config.data.length)


def export_cost(load: Workload) -> Cost:
    size = sum(load.sizes.export_bytes[name] for name in set(load.settings.formats))
    memory = max(load.table_bytes, 10 * load.head_weights) + 8 * load.held
    return Cost(memory=memory, traffic=2 * size, result_bytes=size)


def evaluate_cost(load: Workload) -> Cost:
    sizes = [
        (each.windows, each.length) for each in (load.config.eval, *load.config.eval.named.values())
    ]
    length = max(own for _, own in sizes)
    scoring = load.scoring(math.ceil(sum(count * own for count, own in sizes) / length), length)
    least, held, missing = load.resident(0)
    is_small = load.on_gpu or load.sizes.model_weights <= MOST_SAMPLED_WEIGHTS
    replies = load.settings.replies
    if not (load.settings.samples or replies) or missing or not is_small:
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


def task_cost(load: Workload) -> Cost:
    questions = load.settings.limit or QUESTIONS
    whole = (2 if load.on_gpu else 8) * load.sizes.model_weights + load.block_bytes
    return Cost(
        memory=whole + GIB if load.job.uses_gpu else 0,
        host_memory=2 * load.sizes.table_weights,
        operations=2 * load.model_operations * TOKENS_PER_QUESTION * questions,
        traffic=load.sizes.base_model_bytes,
    )


def imatrix_cost(load: Workload) -> Cost:
    length, original = load.config.data.length, load.sizes.base_model_bytes
    return Cost(
        # llama.cpp maps the file, and leaves on the host what doesn't fit a GPU.
        memory=load.table_bytes + load.block_bytes + 4 * length * load.shape.vocabulary,
        spare_memory=min(original, load.room(load.table_bytes + load.block_bytes)),
        host_memory=load.table_bytes + load.block_bytes,
        operations=load.model_operations * load.settings.sequences * length,
        traffic=3 * original,
        cache_bytes=original,
    )


def baseline_cost(load: Workload) -> Cost:
    scoring = load.scoring(load.config.eval.windows, load.config.eval.length)
    files, size = stock_files.MOST_FILES, load.sizes.export_bytes[GGUF.name]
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
