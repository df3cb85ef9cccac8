"""What the jobs of a layer cost."""

from dataclasses import replace

from gsqflow.config.recipe import Quant
from gsqflow.formats.widths import NEAREST, TERNARY
from gsqflow.planning.cost.training_cost import training_cost
from gsqflow.planning.cost.workload import GIB, Cost, Workload


def capture_cost(load: Workload) -> Cost:
    streams, stored = 1 + bool(load.job.inputs("tables")), 2 * load.sizes.table_weights
    return Cost(
        memory=max(load.table_bytes, 10 * load.head_weights * (streams - 1)) + 12 * load.tokens,
        host_memory=stored,
        traffic=streams * (load.stream_bytes + stored),
    )


def hessian_cost(load: Workload) -> Cost:
    sequential, width = load.settings.hessian.sequential, load.shape.width
    tokens, entries = (
        load.settings.hessian.sequences * load.config.data.length,
        load.hessian_entries,
    )
    passing = load.pass_tokens() * (20 * load.widest + 24 * width)
    taking = (7 if sequential else 4) * load.held + 8 * entries + passing
    # A sequential pass goes a part of the way for each input. Any other also makes the targets.
    passes = 4 * tokens if sequential else tokens + load.tokens
    streams = 8 * tokens / load.tokens if sequential else 2 + tokens / load.tokens
    solving = load.solving_operations(load.held - load.largest) / 2 * sequential
    return Cost(
        memory=max(taking, 4 * load.held + 16 * entries),
        host_memory=8 * entries,
        operations=load.forward_operations * passes + load.statistics_operations(tokens) + solving,
        traffic=streams * load.stream_bytes + 2 * load.held,
        result_bytes=8 * entries + 4 * width * (width + load.widest) * sequential,
    )


def gptq_cost(load: Workload) -> Cost:
    return Cost(
        memory=load.solving_bytes,
        host_memory=max(4 * load.widest**2, 3 * load.quantized),
        operations=load.solving_operations(load.quantized),
        traffic=16 * load.hessian_entries + 2 * load.held,
        result_bytes=3 * load.quantized + load.sizes.scale_bytes(load.parts),
    )


def _logits_per_weight(load: Workload, scheme: Quant) -> float:
    shifts = load.settings.gumbel.shifts
    shifted = 2 if shifts == NEAREST else 1 + 2 * shifts
    if load.config.chooses_types or (load.job.allocation and not scheme.format):
        return max(4, shifted)  # the most of any choice
    if scheme.format and scheme.format.startswith("iq") and scheme.bits != 4:
        return 1.5  # a codebook's few for each vector, with the candidates themselves
    return {1: 2, 2: 4, TERNARY: 3}.get(scheme.bits, shifted)


def gumbel_cost(load: Workload) -> Cost:
    gumbel = load.settings.gumbel
    logits = int(sum(part.weights * _logits_per_weight(load, part.scheme) for part in load.parts))
    state = logits * (4 if gumbel.state == "bfloat16" else 8)  # with their momenta
    is_plain = not load.on_gpu or load.config.cuda.kernels == "plain"
    # The plain path keeps a draw's derivatives, and several draws' gradients are summed.
    working = 4 * logits * (is_plain + bool(gumbel.noise_batch))
    result = load.quantized + load.sizes.scale_bytes(load.parts)
    heads = (4 if load.on_gpu else 8) * load.head_weights + GIB * load.on_gpu
    cost = training_cost(load, state, working, result, heads * bool(load.job.inputs("tables")))
    if load.job.inputs("tables"):
        tokens = gumbel.steps * gumbel.batch * load.config.data.length
        cost = replace(cost, operations=cost.operations + 6 * load.head_weights * tokens)
    hessian = load.job.reads["gptq"].reads.get("hessian")
    if load.job.shard is not None or (hessian and not hessian.settings.hessian.sequential):
        return cost
    # This job makes the targets.
    operations = cost.operations + load.forward_operations * load.tokens
    return replace(cost, operations=operations, traffic=cost.traffic + 2 * load.stream_bytes)


def pack_cost(load: Workload) -> Cost:
    assert load.job.layer is not None
    sizes, parts = load.sizes, load.sizes.whole_layer(load.job.layer)
    largest = max(Workload(job, sizes, load.machine).quantized for job in load.job.reads.values())
    return Cost(
        memory=3 * largest + 8 * load.largest,
        traffic=2 * sum(part.weights for part in parts),
        result_bytes=sizes.packed_bytes(parts),
    )


def propagate_cost(load: Workload) -> Cost:
    # Behind routed experts, no earlier job has made the original's outputs.
    streams, experts = 2 if load.routed_bytes else 1, load.kept_experts_bytes
    held = load.round_bytes(3 * load.tokens) if load.routed_bytes else 0
    rounds = -(-12 * load.tokens * load.shape.width // load.portions.round)
    again = (rounds - 1) * (load.routed_bytes - experts) * load.on_gpu
    return Cost(
        memory=8 * load.held + load.pass_bytes() + experts + held,
        operations=streams * load.forward_operations * load.tokens,
        traffic=streams * (2 * load.stream_bytes + load.routed_bytes + again) + 3 * load.held,
    )


def route_cost(load: Workload) -> Cost:
    linears = load.sizes.linear_weights(load.job.layer or 0)
    routed = load.figures.block * 2 * (load.per_token - linears)
    return Cost(
        memory=8 * linears + 2 * load.pass_bytes(),
        operations=2 * (load.forward_operations - routed) * load.tokens,
        traffic=4 * load.stream_bytes,
    )


def expert_gptq_cost(load: Workload) -> Cost:
    tokens = load.settings.hessian.sequences * load.config.data.length
    experts = len(range(*load.settings.experts))
    pairs = tokens * load.per_token * experts // load.quantized
    taking = 2 * load.forward_operations * tokens + load.statistics_operations(pairs) / experts
    solving = gptq_cost(load)
    return replace(
        solving,
        memory=12 * load.quantized + 14 * load.hessian_entries + 2 * load.pass_bytes(),
        operations=solving.operations + taking,
        traffic=2 * load.met_share * load.stream_bytes * tokens / load.tokens + 2 * load.held,
    )


def factorize_cost(load: Workload) -> Cost:
    return Cost(
        memory=load.solving_bytes,
        operations=2 * load.solving_operations(),
        traffic=load.stream_bytes,
        result_bytes=32 * load.sizes.packed_bytes(load.parts),  # a float32 for each sign
    )


def factor_train_cost(load: Workload) -> Cost:
    signs = 8 * load.sizes.packed_bytes(load.parts)
    # Each has a latent value and Adam's two moments, and in a step a gradient and its sum.
    return training_cost(load, 12 * signs, 8 * signs, signs)
