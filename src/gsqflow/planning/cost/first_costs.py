"""What the jobs ahead of the first layer cost."""

import math
from dataclasses import replace

from gsqflow.gguf.pinned_converter import PINNED
from gsqflow.models.shape import SLICE_WEIGHTS
from gsqflow.planning.cost.workload import (
    BF16,
    FACTORING,
    FP32,
    HEAD_PASSES,
    INT64,
    LOADED,
    MULTIPLY_ADD,
    TRAINING_PASSES,
    Cost,
    Workload,
)
from gsqflow.planning.resolve.table_choices import table_width
from gsqflow.portions import OUTPUT_BAND, PROFILES, ROUNDED_BYTES, column_bands, writes_rounded

TOKENIZED_PER_SECOND = 1e6
# For each generated token: launching a block's kernels, and reading weights and cache from memory.
SECONDS_PER_BLOCK = 3e-4
UPLOAD_SPEED = 4e9  # of the blocks that don't fit, from the page cache
HOST_SPEED = 8e9  # the same from the host's memory
UNPACKING_BYTES = 9  # that a GPU moves for each weight of a 4-bit copy
ROUNDED_ROWS = 420  # of each matrix that `measure` samples, summed over the formats
SHARES_PER_LAYER = 5  # of each token: for four distinct inputs, and for the output
MOST_GENERATED_ROWS = 256
OPENING_SECONDS = 6  # to build a whole model or a file's vocabulary, and to start other programs
REWRITING_TOKENS = 4096  # to measure on, and the proof's in float32 through both models


def convert_cost(load: Workload) -> Cost:
    size = BF16 * load.sizes.model_weights
    stack = load.sizes.routed_weights(load.sizes.largest_layer) // 3  # gate, up or down
    memory = (LOADED + 2 * FP32) * max(load.head_weights, stack)
    is_padded = isinstance(load.config.rewrite, list) and bool(load.config.rewrite)
    needs_copy = (
        load.config.gguf.converter != PINNED if is_padded else load.config.adapter == "merge"
    )
    copy = size * needs_copy  # for the converter to read
    return Cost(
        memory=memory,
        traffic=2 * (size + copy),
        waiting_seconds=OPENING_SECONDS,
        result_bytes=size,
        cache_bytes=copy,
    )


original_gguf_cost = convert_cost


def trim_cost(load: Workload) -> Cost:
    sizes = load.sizes
    layers = range(sizes.shape.layers)
    in_layers = sum(sizes.linear_weights(layer) + sizes.routed_weights(layer) for layer in layers)
    kept = BF16 * (sizes.model_weights - in_layers)
    return Cost(traffic=BF16 * sizes.model_weights, result_bytes=kept)


def rewrite_cost(load: Workload) -> Cost:
    size, passes = load.sizes.base_model_bytes, load.forward(REWRITING_TOKENS)
    memory = max(passes.memory, load.table_bytes + load.two_heads_bytes)
    return replace(passes, memory=memory, traffic=4 * size)


def match_cost(load: Workload) -> Cost:
    return Cost(
        memory=(LOADED + FP32) * load.held,
        traffic=2 * load.sizes.base_model_bytes,
        waiting_seconds=OPENING_SECONDS,
    )


def preflight_cost(load: Workload) -> Cost:
    memory = max(load.table_bytes, load.two_heads_bytes) + load.two_blocks_bytes
    return Cost(memory=memory, traffic=load.sizes.base_model_bytes, waiting_seconds=OPENING_SECONDS)


recheck_cost = preflight_cost


def tokenize_cost(load: Workload) -> Cost:
    settings, tokens = load.settings, load.tokens
    if not settings.generated_share:
        return Cost(memory=4 * INT64 * tokens, waiting_seconds=tokens / TOKENIZED_PER_SECOND)
    windows = settings.sequences + settings.held_out + settings.windows
    return generation_cost(load, math.ceil(windows * settings.generated_share), settings.length)


def generation_cost(load: Workload, windows: int, length: int) -> Cost:
    shape, linears = load.shape, load.shape.linears(load.sizes.largest_layer)
    keys_and_values = 2 * linears.get("self_attn.k_proj", (shape.width,))[0]
    cache = load.figures.weight_bytes * shape.layers * keys_and_values * length  # of a window
    batch = max(1, min(windows, MOST_GENERATED_ROWS, load.portions.cache // cache))
    machine, weights = load.machine, load.sizes.model_weights
    if load.on_gpu and writes_rounded(weights, machine.planned_gpu_memory, machine.host_memory):
        least, _, _ = load.resident(batch * cache)
        blocks = weights - load.sizes.table_weights
        held = min(int(ROUNDED_BYTES * blocks), load.room(least + load.portions.round))
        on_host = int(ROUNDED_BYTES * blocks) - held
        read, uploading = UNPACKING_BYTES * blocks, on_host / HOST_SPEED
        launching = 3 + 2 * load.routed_bytes // (BF16 * SLICE_WEIGHTS)  # blocks' worth
    else:
        least, held, missing = load.resident(batch * cache)
        read = held * load.figures.weight_bytes // load.figures.resident_bytes
        on_host, uploading, launching = 0, missing / UPLOAD_SPEED, 1
    read += batch * cache // 2  # on average the cache is half full
    step = launching * SECONDS_PER_BLOCK * shape.layers + read / load.figures.memory_speed
    return Cost(
        memory=least + held * (not load.on_gpu),
        spare_memory=held,
        host_memory=load.stored_table_bytes + on_host,
        operations=load.model_operations * windows * length,
        traffic=load.sizes.base_model_bytes,
        waiting_seconds=math.ceil(windows / batch) * length * (step + uploading),
    )


def converse_cost(load: Workload) -> Cost:
    # Short conversations share a window, and each waits for its batch's longest.
    cost = generation_cost(load, 2 * load.settings.windows, load.settings.length)
    return cost if load.job.uses_gpu else Cost(waiting_seconds=cost.waiting_seconds)


def fisher_cost(load: Workload) -> Cost:
    shape, length = load.shape, load.config.data.length
    at_once = min(load.tokens, length * load.portions.probed_windows(length, shape.width))
    inputs = shape.layers * shape.width * load.sizes.activation_bytes  # of one token
    shares = BF16 * SHARES_PER_LAYER * shape.layers * load.tokens
    outputs = (rows for rows, _ in shape.linears(load.sizes.largest_layer).values())
    banded = sum(rows * math.gcd(rows, OUTPUT_BAND) for rows in outputs)  # in one layer
    moments = FP32 * banded
    held = shares + shape.layers * moments
    hessian, states = FP32 * shape.width**2, FP32 * at_once * shape.width
    # Part of what the way back needs is in float32 whatever the precision.
    token = load.token_bytes(per_widest=22 * load.widening, per_width=24)
    saved = token * load.pass_tokens()
    backward = FP32 * load.held + load.kept_experts_bytes + max(BF16 * load.held, saved)
    head = load.table_bytes if load.on_gpu else max(load.table_bytes, load.two_heads_bytes)
    # Twice forward, and back to the inputs alone.
    passes = 3 * shape.layers * load.forward_operations + HEAD_PASSES * load.head_operations
    passes += shape.layers * MULTIPLY_ADD * banded
    rounds = math.ceil(load.tokens / at_once)
    kept_moments = 2 * shape.width * min(shape.width, OUTPUT_BAND)  # those of queries and keys
    return Cost(
        memory=max(backward, head) + states + hessian + moments + held * (not load.on_gpu),
        host_memory=load.stored_table_bytes + held,
        operations=passes * load.tokens,
        traffic=2 * (rounds * load.sizes.base_model_bytes + inputs * load.tokens),
        cache_bytes=inputs * at_once,
        checkpoint_bytes=held * (rounds > 1),
        result_bytes=hessian + shares + shape.layers * FP32 * kept_moments,
    )


def measure_cost(load: Workload) -> Cost:
    tokens, shape = load.hessian_tokens, load.shape
    inputs = shape.layers * tokens * shape.width * load.sizes.activation_bytes
    states_and_gradients = 2 * FP32 * tokens * shape.width
    band = max(column_bands(load.widest, tokens))
    entries = min(load.hessian_entries, band * (load.widest + 3 * shape.width))
    solving = FP32 * load.held + 2 * FP32 * entries + FACTORING * band**2
    backward = LOADED * (load.held + entries) + TRAINING_PASSES * load.pass_bytes()
    head = load.table_bytes if load.on_gpu else max(load.table_bytes, load.two_heads_bytes)
    # Twice forward, and back to the inputs alone. Each entry has a Hessian, moments and a price.
    passes = 3 * shape.layers * load.forward_operations + HEAD_PASSES * load.head_operations
    statistics = load.figures.float32 * entries * (4 * tokens + 5 * band)
    rounding = load.figures.fitting * ROUNDED_ROWS * (load.widest + 5 * shape.width)
    return Cost(
        memory=max(solving, backward, head) + states_and_gradients,
        host_memory=load.stored_table_bytes,
        operations=passes * tokens + shape.layers * (statistics + rounding),
        traffic=2 * (load.sizes.base_model_bytes + inputs),  # on the way forward, and back
        cache_bytes=inputs,
    )


def head_cost(load: Workload) -> Cost:
    width = table_width(load.job.stage, load.shape)
    weights = load.shape.vocabulary * width
    at_once = min(weights, PROFILES[load.device].table_weights)
    solving = 5 * FP32 * at_once
    packing = FP32 * weights  # on the host
    factoring = FACTORING * width**2 if load.job.inputs("fisher") else 0
    factors = (2 if factoring else 1) * FP32 * width**2  # with error feedback, or an identity
    return Cost(
        memory=max(factoring, factors + solving) + packing * (not load.on_gpu),
        host_memory=packing,
        operations=weights * (load.figures.float32 * width + load.figures.fitting),
        launches=load.solving_launches(width * math.ceil(weights / at_once)),
        traffic=BF16 * weights,
        result_bytes=weights * 3 // 4,  # as in the types that a size usually gives a table
    )


embedding_cost = per_layer_embedding_cost = head_cost
