"""What the jobs of a layer cost."""

import math
from dataclasses import replace

from gsqflow.config.groups import MLP, QK, phase_of
from gsqflow.config.recipe import Quant
from gsqflow.formats.widths import NEAREST, TERNARY
from gsqflow.planning.cost.workload import (
    BF16,
    FP32,
    GIB,
    INT64,
    LOADED,
    MULTIPLY_ADD,
    SOLVED,
    TRAINING_PASSES,
    Cost,
    Workload,
)
from gsqflow.planning.graph.job import Job
from gsqflow.portions import COMMON_TOKENS, PEAK_OVER_SAVED, POOL_VISITS, SOLVING_RESERVE, pool_size

STREAMS = 2  # the original model's activations, and the quantized one's
RESTARTED_PASSES = 1.3  # more for a batch that can't stay paused, and starts over for each input
EXPERT_LAUNCHES = 8  # for each expert's Hessians in each pass
TRAINING_RESERVE = 88  # bytes for each trained weight, before windows are kept on a GPU


def capture_cost(load: Workload) -> Cost:
    differ = bool(load.job.inputs("tables"))  # the streams, by a quantized embedding
    token_ids = (INT64 + FP32) * load.tokens
    tables = (
        load.table_bytes if load.on_gpu else max(load.table_bytes, load.two_heads_bytes * differ)
    )
    return Cost(
        memory=tables + token_ids + load.embedded_bytes,
        host_memory=load.stored_table_bytes,
        traffic=(1 + differ) * (load.stream_bytes + load.stored_table_bytes),
    )


def hessian_cost(load: Workload) -> Cost:
    """A pass that takes the original stream also makes the targets."""
    tokens, block = load.hessian_tokens, (FP32 + load.figures.weight_bytes) * load.held
    taking = block + load.pass_tokens() * load.token_bytes(per_widest=20, per_width=24)
    joint = Cost(
        memory=max(taking, block + load.hessian_bytes) + load.hessian_bytes,
        host_memory=load.hessian_bytes,
        operations=load.forward_operations * (tokens + load.tokens)
        + load.statistics_operations(tokens),
        traffic=(tokens / load.tokens + STREAMS) * load.stream_bytes + load.stored_block_bytes,
        result_bytes=load.hessian_bytes,
    )
    if not load.settings.hessian.sequential:
        return joint
    streams = STREAMS if _takes_original(load.job, load) else 1
    wanted = streams * tokens * load.token_bytes(per_widest=6 * load.widening, per_width=16)
    paused = min(wanted, streams * load.portions.round)
    restarted = streams * tokens * (1 - paused / wanted)
    solving, width = _solving_cost(load), load.shape.width
    lags = FP32 * width * (width + load.widest)
    statistics = (load.hessian_bytes + lags) * load.config.keep_intermediates
    memory = max(taking + 2 * FP32 * load.widest**2, solving.memory)
    spare = load.room(block + SOLVING_RESERVE * (load.widest**2 + load.largest))
    return Cost(
        memory=memory + (0 if load.on_gpu else paused + statistics),
        # Room is set aside for the MLP that holds the most, and a usual one takes half of it.
        spare_memory=min(paused, spare // 2) // 2,
        host_memory=statistics + solving.host_memory,
        launches=solving.launches,
        operations=joint.operations * streams / STREAMS
        + solving.operations
        + load.forward_operations * RESTARTED_PASSES * restarted,
        traffic=joint.traffic + (1 + 4 * restarted / load.tokens) * load.stream_bytes,
        result_bytes=statistics + solving.result_bytes,
    )


def _takes_original(hessian: Job, load: Workload) -> bool:
    settings = hessian.settings
    has_drift = settings.gptq.drift_correction or load.config.keep_intermediates
    return bool(has_drift) or not settings.hessian.sequential


def _solving_bytes(load: Workload) -> int:
    at_once = min(load.largest, load.portions.solved_weights)
    return LOADED * load.held + 2 * FP32 * (load.widest**2 + load.largest) + 3 * FP32 * at_once


def gptq_cost(load: Workload) -> Cost:
    cost, hessian = _solving_cost(load), load.job.reads.get("hessian")
    if hessian and hessian.settings.hessian.sequential:  # which has solved, so this only copies
        return Cost(traffic=2 * cost.result_bytes, result_bytes=cost.result_bytes)
    return cost


def _solving_cost(load: Workload) -> Cost:
    return Cost(
        memory=_solving_bytes(load),
        host_memory=max(FP32 * load.widest**2, SOLVED * load.quantized),
        operations=load.solving_operations(load.quantized),
        launches=load.solving_launches(load.looped_columns),
        traffic=2 * load.hessian_bytes + load.stored_block_bytes,  # checked, and then read
        result_bytes=SOLVED * load.quantized + load.sizes.scale_bytes(load.parts),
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
    gumbel, through_head = load.settings.gumbel, bool(load.job.inputs("tables"))
    result = load.quantized + load.sizes.scale_bytes(load.parts)
    if not gumbel.steps and not load.config.init_gguf:  # it only hands GPTQ's weights on
        return Cost(memory=result, traffic=SOLVED * load.quantized, result_bytes=result)
    logits = int(sum(part.weights * _logits_per_weight(load, part.scheme) for part in load.parts))
    state = 2 * logits * (BF16 if gumbel.state == "bfloat16" else FP32)  # with their momenta
    is_plain = not load.on_gpu or load.config.cuda.kernels == "plain"
    # The plain path keeps a draw's derivatives, and several draws' gradients are summed.
    working = FP32 * logits * (is_plain + bool(gumbel.noise_batch))
    common = min(COMMON_TOKENS, load.shape.vocabulary) * load.shape.width
    heads = STREAMS * load.figures.weight_bytes * common + GIB // 3 * load.on_gpu
    cost = _training_cost(load, state, working, result, heads * through_head)
    tokens = gumbel.steps * gumbel.batch * load.config.data.length
    operations = cost.operations + TRAINING_PASSES * MULTIPLY_ADD * common * tokens * through_head
    hessian = load.job.reads["gptq"].reads.get("hessian")
    if load.job.shard is not None or (hessian and _takes_original(hessian, load)):
        return replace(cost, operations=operations)
    # This job makes the targets: it reads one stream and writes another.
    operations += load.forward_operations * load.tokens
    return replace(cost, operations=operations, traffic=cost.traffic + 2 * load.stream_bytes)


expert_gumbel_cost = gumbel_cost


def pack_cost(load: Workload) -> Cost:
    assert load.job.layer is not None
    sizes, parts = load.sizes, load.sizes.whole_layer(load.job.layer)
    largest = max(Workload(job, sizes, load.machine).quantized for job in load.job.reads.values())
    return Cost(
        memory=SOLVED * largest + INT64 * load.largest,
        traffic=BF16 * sum(part.weights for part in parts),
        result_bytes=sizes.pack_bytes(parts),
    )


def _is_solved_already(load: Workload) -> bool:
    """Whether the layer's `hessian` job is sure to have written the next layer's inputs."""
    if not (pack := load.job.reads.get("pack")) or load.routed_bytes:
        return False
    assert load.job.layer is not None
    recipe, linears = load.config.recipe(load.job.layer), pack.reads["linears"]
    is_whole = recipe.hessian.sequences >= load.config.data.sequences and not linears.phase
    solves = recipe.hessian.sequential and recipe.solves and not recipe.quant.is_factored
    if not solves or not is_whole or recipe.gumbel.steps:
        return False
    hessian = linears.reads["gptq"].reads["hessian"]
    return load.config.streams == 1 or _takes_original(hessian, load)


def propagate_cost(load: Workload) -> Cost:
    if _is_solved_already(load):
        return Cost(memory=SOLVED * load.held, traffic=load.held)
    # Behind routed experts, no earlier job has made the original's outputs.
    streams, experts = load.settings.streams if load.routed_bytes else 1, load.kept_experts_bytes
    states = 3 * load.tokens  # the block's and the experts' inputs, and their outputs
    held = load.round_bytes(states) if load.routed_bytes else 0
    again = (load.rounds(states) - 1) * (load.routed_bytes - experts) * load.on_gpu
    return Cost(
        memory=load.two_blocks_bytes + load.cast_bytes + load.pass_bytes() + experts + held,
        operations=streams * load.forward_operations * load.tokens,
        traffic=streams * (2 * load.stream_bytes + load.routed_bytes + again) + SOLVED * load.held,
    )


def route_cost(load: Workload) -> Cost:
    linears = load.sizes.linear_weights(load.job.layer or 0)
    routed = load.figures.block * MULTIPLY_ADD * (load.per_token - linears)
    return Cost(
        memory=STREAMS * (FP32 * linears + load.pass_bytes()),
        operations=STREAMS * (load.forward_operations - routed) * load.tokens,
        traffic=2 * STREAMS * load.stream_bytes,  # read and written
    )


def expert_gptq_cost(load: Workload) -> Cost:
    tokens, experts = load.hessian_tokens, len(range(*load.settings.experts))
    pairs = tokens * load.per_token * experts // load.quantized  # of a token and an expert
    summing = MULTIPLY_ADD * load.figures.float32 * load.hessian_entries * pairs / experts
    taking = load.forward_operations * tokens + summing
    inputs = load.met_share * load.stream_bytes * tokens / load.tokens
    solving, hessians = _solving_cost(load), (FP32 + LOADED) * load.hessian_entries
    return replace(
        solving,
        memory=3 * FP32 * load.quantized + hessians + load.pass_bytes(),
        operations=solving.operations + taking,
        launches=solving.launches + experts * EXPERT_LAUNCHES * tokens / load.pass_tokens(),
        traffic=inputs + load.stored_block_bytes,
    )


def factorize_cost(load: Workload) -> Cost:
    signs = 8 * load.sizes.packed_bytes(load.parts)
    decomposing = 8 * load.figures.float64 * load.widest * load.held
    return Cost(
        memory=_solving_bytes(load),
        operations=2 * decomposing,  # once for each path
        traffic=load.stream_bytes,
        result_bytes=FP32 * signs,
    )


def factor_train_cost(load: Workload) -> Cost:
    signs = 8 * load.sizes.packed_bytes(load.parts)
    # Each has a latent value and Adam's two moments, and in a step a gradient and its sum.
    return _training_cost(load, 3 * FP32 * signs, 2 * FP32 * signs, signs)


def _training_cost(
    load: Workload, state_bytes: int, working_bytes: int, result_bytes: int, beside: int = 0
) -> Cost:
    """`state_bytes` are what a checkpoint holds, and the processes share them and `working_bytes`.

    `beside` is what the objective holds besides the block.
    """
    gumbel, data, figures = load.settings.gumbel, load.config.data, load.figures
    steps, batch, processes = gumbel.steps, gumbel.batch, load.job.launch(load.config).processes
    uses = 0 if load.job.phase == QK else steps * batch  # that phase trains on Hessians
    untrained = figures.weight_bytes * (load.held - load.quantized)
    trained = figures.trained_bytes * load.quantized + (state_bytes + working_bytes) // processes
    memory = beside + _training_pass_bytes(load, math.ceil(batch / processes)) + untrained
    memory = max(load.block_bytes, memory + (trained if steps else 4 * FP32 * load.quantized))

    window = STREAMS * load.met_share * load.stream_bytes / (data.sequences + data.held_out)
    used, pool = min(uses, data.sequences), pool_size(gumbel.pool, uses, data.sequences)
    headroom = 2 * load.portions.training_pass
    room = load.room(memory + headroom)
    if pool:
        # Each process has a pool of its own, and some windows pass from one to another.
        kept, reads = pool * window, round(POOL_VISITS * data.sequences * math.sqrt(processes))
    elif (used + data.held_out) * window <= load.room(TRAINING_RESERVE * load.quantized) - headroom:
        kept, reads = (data.sequences + data.held_out) * window, used
    else:
        kept, reads = 0, uses
    # Three losses decide what is kept, and each validation takes a soft and a hard one.
    checks = data.held_out * (3 + 2 * math.ceil(steps / load.config.validation_steps))
    cached = _cached_streams(load, pool) * load.stream_bytes
    # A shard computes a window's targets whenever it reads one for the pool.
    targets = (reads if pool else used) * (load.job.shard is not None)
    passes = TRAINING_PASSES * uses + checks + targets
    draws = steps * batch / min(batch, gumbel.noise_batch or batch)
    sampling = figures.sampling * load.quantized * draws
    weights = load.stored_block_bytes + 2 * SOLVED * load.quantized  # checked, and then read
    return Cost(
        memory=memory + (0 if load.on_gpu else int(kept)),
        spare_memory=int(min(kept, room)),
        host_memory=int(max(0, kept - room)) + SOLVED * load.quantized,
        saving_memory=state_bytes if steps and load.on_gpu else 0,
        operations=load.forward_operations * data.length * passes + sampling,
        traffic=(reads + checks) * window + 2 * cached + weights,
        result_bytes=result_bytes,
        checkpoint_bytes=state_bytes if steps else 0,
        cache_bytes=int(cached),
    )


def _training_pass_bytes(load: Workload, batch: int) -> int:
    """Return the size of a micro-batch's activations."""
    length = load.config.data.length
    if load.job.shard is not None:
        experts = load.per_token // (3 * load.shape.width * load.widest) + 1  # that a token meets
        saved = load.token_bytes(per_widest=6 * experts, per_width=6 * experts + 12)
    else:
        saved = load.token_bytes(per_widest=11, per_width=28)
    window = int(PEAK_OVER_SAVED * load.widening * saved * length)
    if not load.on_gpu:
        return FP32 // BF16 * window * min(batch, load.pass_tokens() // length)
    return window * max(1, min(batch, load.portions.training_pass // window))


def _cached_streams(load: Workload, pool: int | None) -> float:
    """A shard's inputs and targets, or the output of attention if that is not trained."""
    if load.job.shard is not None:
        return 0 if pool else STREAMS * load.met_share
    assert load.job.layer is not None
    linears = load.sizes.choices[load.job.layer].linears
    return load.job.phase == MLP or all(phase_of(name) == MLP for name in linears)
