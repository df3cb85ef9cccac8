"""What it costs to train a layer or a shard of its experts."""

import math

from gsqflow.config.groups import MLP, QK, phase_of
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.portions import PEAK_OVER_SAVED, POOL_VISITS, pool_size


def training_cost(
    load: Workload, state_bytes: int, working_bytes: int, result_bytes: int, beside: int = 0
) -> Cost:
    """`state_bytes` are what a checkpoint holds, and the processes share them and `working_bytes`.

    `beside` is what the objective holds besides the block.
    """
    gumbel, data = load.settings.gumbel, load.config.data
    steps, batch = gumbel.steps, gumbel.batch
    processes, on_hessian = load.job.launch(load.config).processes, load.job.phase == QK
    uses = 0 if on_hessian else steps * batch
    untrained = (2 if load.on_gpu else 4) * (load.held - load.quantized)
    trained = (
        load.figures.trained_bytes * load.quantized + (state_bytes + working_bytes) // processes
    )
    memory = beside + _pass_bytes(load, math.ceil(batch / processes)) + untrained
    memory = max(load.block_bytes, memory + (trained if steps else 16 * load.quantized))

    window = 2 * load.met_share * load.stream_bytes / (data.sequences + data.held_out)
    used, pool = (
        min(uses, data.sequences),
        pool_size(gumbel.pool, uses, data.sequences),
    )
    room = load.room(memory + 2 * load.portions.training_pass)
    if pool:
        # Each process has a pool of its own, and some windows pass from one to another.
        kept, reads = pool * window, round(POOL_VISITS * data.sequences * math.sqrt(processes))
    elif (used + data.held_out) * window <= load.room(
        88 * load.quantized
    ) - 2 * load.portions.training_pass:
        kept, reads = (data.sequences + data.held_out) * window, used
    else:
        kept, reads = 0, uses
    checks = data.held_out * (3 + 2 * math.ceil(steps / load.config.validation_steps))
    cached = _cached_streams(load, pool) * load.stream_bytes
    # A shard computes a window's targets whenever it reads one for the pool.
    passes = 3 * uses + checks + (reads if pool else used) * (load.job.shard is not None)
    sampling = (
        load.figures.sampling
        * load.quantized
        * steps
        * batch
        / min(batch, gumbel.noise_batch or batch)
    )
    return Cost(
        memory=memory + (0 if load.on_gpu else int(kept)),
        spare_memory=int(min(kept, room)),
        host_memory=int(max(0, kept - room)) + 3 * load.quantized,
        saving_memory=state_bytes if steps and load.on_gpu else 0,
        operations=load.forward_operations * data.length * passes + sampling,
        traffic=(reads + checks) * window + 2 * cached + 2 * load.held + 6 * load.quantized,
        result_bytes=result_bytes,
        checkpoint_bytes=state_bytes if steps else 0,
        cache_bytes=int(cached),
    )


def _pass_bytes(load: Workload, batch: int) -> int:
    """Return those of a micro-batch's activations."""
    length, width = load.config.data.length, load.shape.width
    if load.job.shard is not None:
        saved = 6 * (load.per_token // (3 * width * load.widest) + 1) * (width + load.widest)
        saved += 12 * width
    else:
        saved = 11 * load.widest + 28 * width
    window = int(PEAK_OVER_SAVED * saved * length)
    if not load.on_gpu:
        return 2 * window * min(batch, load.pass_tokens() // length)
    return window * max(1, min(batch, load.portions.training_pass // window))


def _cached_streams(load: Workload, pool: int | None) -> float:
    """A shard's inputs and targets, or the output of attention if that is not trained."""
    if load.job.shard is not None:
        return 0 if pool else 2 * load.met_share
    assert load.job.layer is not None
    linears = load.sizes.choices[load.job.layer].linears
    return load.job.phase == MLP or all(phase_of(name) == MLP for name in linears)
