"""What it costs to read text, and to have the model write it."""

import math

from gsqflow.planning.cost.workload import Cost, Workload

# For each generated token: launching a block's kernels, and reading weights and cache from memory.
SECONDS_PER_BLOCK = 3e-4
UPLOAD_SPEED = 4e9  # of the blocks that don't fit, from the page cache
MOST_GENERATED_ROWS = 256


def tokenize_cost(load: Workload) -> Cost:
    settings = load.settings
    if not settings.generated_share:
        return Cost(memory=32 * load.tokens, waiting_seconds=load.tokens / 1e6)
    windows = settings.sequences + settings.held_out + settings.windows
    return generation_cost(load, math.ceil(windows * settings.generated_share), settings.length)


def generation_cost(load: Workload, windows: int, length: int) -> Cost:
    sizes, linears = load.sizes, load.shape.linears(load.sizes.largest_layer)
    keys = linears.get("self_attn.k_proj", (load.shape.width,))[0]
    window = (4 if load.on_gpu else 8) * load.shape.layers * keys * length
    batch = max(1, min(windows, MOST_GENERATED_ROWS, load.portions.cache // window))
    least, held, missing = load.resident(batch * window)
    read = held / (1 if load.on_gpu else 2) + batch * window / 2
    step = SECONDS_PER_BLOCK * load.shape.layers + read / load.figures.memory_speed
    return Cost(
        memory=least + held * (not load.on_gpu),
        spare_memory=held,
        host_memory=2 * sizes.table_weights,
        operations=load.model_operations * windows * length,
        traffic=sizes.base_model_bytes,
        waiting_seconds=math.ceil(windows / batch) * length * (step + missing / UPLOAD_SPEED),
    )


def converse_cost(load: Workload) -> Cost:
    # Short conversations share a window, and each waits for its batch's longest.
    cost = generation_cost(load, 2 * load.settings.windows, load.settings.length)
    return cost if load.job.uses_gpu else Cost(waiting_seconds=cost.waiting_seconds)
