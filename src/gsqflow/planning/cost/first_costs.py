"""What the jobs ahead of the first layer cost, other than those that make text."""

from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.portions import PROFILES


def convert_cost(load: Workload) -> Cost:
    size = 2 * load.sizes.model_weights
    largest = max(load.head_weights, load.sizes.routed_weights(load.sizes.largest_layer) // 3)
    return Cost(memory=14 * largest, traffic=2 * size, result_bytes=size)


def match_cost(load: Workload) -> Cost:
    memory = 10 * load.sizes.block_weights(load.sizes.largest_layer)
    return Cost(memory=memory, traffic=2 * load.sizes.base_model_bytes)


def preflight_cost(load: Workload) -> Cost:
    memory = max(load.table_bytes, 10 * load.head_weights) + 8 * load.held
    return Cost(memory=memory, traffic=load.sizes.base_model_bytes)


def measure_cost(load: Workload) -> Cost:
    tokens, shape = load.settings.hessian.sequences * load.config.data.length, load.shape
    inputs = shape.layers * tokens * shape.width * shape.bytes_per_weight
    solving = 4 * load.held + 8 * load.hessian_entries + 20 * load.widest**2
    backward = 6 * load.held + 6 * load.hessian_entries + 3 * load.pass_bytes()
    statistics = load.statistics_operations(tokens) + load.solving_operations(0)
    return Cost(
        memory=max(solving, backward, load.table_bytes) + 8 * tokens * shape.width,
        host_memory=2 * load.sizes.table_weights,
        operations=6 * load.model_operations * tokens + 2 * shape.layers * statistics,
        traffic=2 * load.sizes.base_model_bytes + 2 * inputs,
        cache_bytes=inputs,
    )


def head_hessian_cost(load: Workload) -> Cost:
    tokens = load.settings.hessian.sequences * load.config.data.length
    return Cost(
        memory=load.whole_model_bytes(tokens),
        host_memory=2 * load.sizes.table_weights,
        operations=load.model_operations * tokens,
        traffic=load.model_traffic(tokens),
        result_bytes=4 * load.shape.width**2,
    )


def table_cost(load: Workload) -> Cost:
    weights, width = load.shape.vocabulary * load.shape.width, load.shape.width
    packing = 4 * weights  # on the host
    return Cost(
        memory=20 * width**2
        + 28 * min(weights, PROFILES[load.device].table_weights)
        + packing * (not load.on_gpu),
        host_memory=packing,
        operations=weights * (load.figures.float32 * width + load.figures.fitting),
        traffic=2 * weights,
        result_bytes=weights * 9 // 8,
    )
