"""What it costs to export the model, to score it, and to compare it with llama-quantize's."""

import math
from dataclasses import replace

from gsqflow.config.evaluation import REPLY_TOKENS
from gsqflow.evaluation import stock_files
from gsqflow.export.declarations import GGUF
from gsqflow.planning.cost.first_costs import generation_cost, preflight_cost
from gsqflow.planning.cost.workload import BF16, FP32, GIB, SCORED_LOGIT, Cost, Workload
from gsqflow.planning.graph.baseline import KEPT_FILES

MOST_SAMPLED_WEIGHTS = 2e9  # for the report's samples on a CPU, which hold the whole model
# A task's size is unknown before it is loaded. The largest of the preset have about these.
QUESTIONS, TOKENS_PER_QUESTION = 10_000, 500
SECONDS_PER_WEIGHT = 2e-7  # of llama-quantize on one thread, which is a rough guess
QUANTIZING_THREADS = 4  # unless `threads` is set
EXPORTED_PER_SECOND = 4e7  # bytes that one thread packs and reads back
SCORED_TOKENS = 128  # whose logits exist at once
EXPERT_LOADING = 4  # further bytes for each weight of a block's experts, while all are being read
MODELS = 2  # that are scored together: the original and the quantized one


def _scoring(load: Workload, windows: int, length: int, is_exact: bool = True) -> Cost:
    if is_exact:
        load = Workload(load.job, load.sizes, load.machine, in_float32=True)
    tokens = MODELS * windows * length
    blocks, logits = load.forward(tokens, length), SCORED_TOKENS * load.shape.vocabulary
    heads = load.round_bytes(tokens) + load.two_heads_bytes + SCORED_LOGIT * logits
    # What the head takes beyond the usual type's time.
    in_float32 = load.head_operations * (load.figures.float32 - 1) if is_exact else 0
    return replace(
        blocks,
        memory=max(blocks.memory, heads),
        operations=(load.model_operations + in_float32) * tokens,
        traffic=MODELS * blocks.traffic,
    )


def score_cost(load: Workload) -> Cost:
    return _scoring(load, load.config.eval.windows, load.config.eval.length)


def compare_cost(load: Workload) -> Cost:
    return _scoring(load, load.config.data.held_out, load.config.data.length)


def export_cost(load: Workload) -> Cost:
    size = sum(load.sizes.export_bytes[name] for name in set(load.settings.formats))
    # There is a copy at the top of the folder. release/ shares the result's, unless it is split.
    whole = load.sizes.export_bytes[GGUF.name] if GGUF.name in load.settings.formats else 0
    copies = 2 * size + whole * (whole > load.config.gguf.split_size)
    opening = preflight_cost(load)
    waiting = opening.waiting_seconds + size / EXPORTED_PER_SECOND
    return replace(opening, traffic=size + copies, waiting_seconds=waiting, result_bytes=copies)


def _scoring_all_texts(load: Workload, is_exact: bool = True) -> Cost:
    texts = [load.config.eval, *load.config.eval.named.values()]
    length, tokens = max(text.length for text in texts), sum(t.windows * t.length for t in texts)
    return _scoring(load, math.ceil(tokens / length), length, is_exact)


def evaluate_cost(load: Workload) -> Cost:
    scoring = _scoring_all_texts(load, load.config.eval.precision == "float32")
    least, held, missing = load.resident(0)
    is_small = load.on_gpu or load.sizes.model_weights <= MOST_SAMPLED_WEIGHTS
    replies = load.settings.replies
    if not (load.settings.samples or replies) or missing or not is_small:
        return scoring
    if replies:
        writing = generation_cost(load, replies, REPLY_TOKENS)
        waiting = scoring.waiting_seconds + MODELS * writing.waiting_seconds
        scoring = replace(
            scoring, memory=max(scoring.memory, writing.memory), waiting_seconds=waiting
        )
    if not load.on_gpu:
        return replace(scoring, memory=max(scoring.memory, least + held))
    loading = min(EXPERT_LOADING * load.routed_bytes // BF16, load.room(least + held))
    return replace(scoring, spare_memory=max(0, least + held + loading - scoring.memory))


def task_cost(load: Workload) -> Cost:
    questions = load.settings.limit or QUESTIONS
    whole = load.figures.resident_bytes * load.sizes.model_weights + load.block_bytes
    return Cost(
        memory=whole + GIB if load.job.uses_gpu else 0,
        host_memory=load.stored_table_bytes,
        operations=2 * load.model_operations * TOKENS_PER_QUESTION * questions,
        traffic=load.sizes.base_model_bytes,
    )


def imatrix_cost(load: Workload) -> Cost:
    length, original = load.config.data.length, load.sizes.base_model_bytes
    least = load.table_bytes + load.block_bytes
    return Cost(
        # llama.cpp maps the file, and leaves on the host what doesn't fit a GPU.
        memory=least + FP32 * length * load.shape.vocabulary,
        spare_memory=min(original, load.room(least)),
        host_memory=least,
        operations=load.model_operations * load.settings.sequences * length,
        traffic=3 * original,  # read, written as GGUF, and read again
        cache_bytes=original,
    )


def baseline_file_cost(load: Workload) -> Cost:
    scoring = _scoring_all_texts(load)
    return replace(scoring, host_memory=scoring.host_memory + load.table_bytes)


def baseline_cost(load: Workload) -> Cost:
    scoring = score_cost(load)
    files, size = stock_files.MOST_FILES, load.sizes.export_bytes[GGUF.name]
    threads = load.config.threads or QUANTIZING_THREADS
    seconds = SECONDS_PER_WEIGHT * load.sizes.model_weights / threads
    return replace(
        scoring,
        host_memory=scoring.host_memory + load.table_bytes,
        operations=files * scoring.operations,
        traffic=files * (scoring.traffic + load.sizes.base_model_bytes),
        waiting_seconds=files * seconds,
        result_bytes=KEPT_FILES * size,
        cache_bytes=load.sizes.base_model_bytes + (files - KEPT_FILES) * size,
    )
