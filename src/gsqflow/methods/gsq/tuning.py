"""Choosing how a job trains, from its size and its device."""

from pathlib import Path

import torch

from gsqflow.device import free_bytes, matmul_type, pass_bytes
from gsqflow.jobs.io import JobIO
from gsqflow.methods.gsq.trained_linear import Engine
from gsqflow.training.objectives.workspace import Workspace
from gsqflow.training.schedule import Schedule

# Both are projections. Below the first, a step on a Hopper GPU takes under about 30 ms, of which
# launches are a large part. Above the second, training takes minutes and repays a compilation.
MOST_GRAPH_OPERATIONS = 2e13
LEAST_COMPILED_OPERATIONS = 5e16
# Sampled weights, their gradients and sums, the original and the result; and a team's to share.
WHOLE_BYTES_PER_WEIGHT, SHARED_BYTES_PER_WEIGHT = 24, 64
SUMS_BYTES_PER_WEIGHT = 20  # of the logits' gradients, where a step has several draws


def tune(
    job: JobIO, schedule: Schedule, weights: int, held_out: range, folder: Path
) -> tuple[Engine, Workspace]:
    settings, device, process_group = job.config.cuda, job.device, job.process_group
    fused = bool(schedule.steps) and job.fused
    gumbel, length = job.recipe.gumbel, job.config.data.length
    on_gpu, batches = device.type == "cuda", schedule.batches(process_group)
    operations = 6 * weights * length * schedule.batch / process_group.size
    short = operations < MOST_GRAPH_OPERATIONS
    long = on_gpu and fused and operations * schedule.steps > LEAST_COMPILED_OPERATIONS
    graphs = on_gpu and (short if settings.graphs == "auto" else settings.graphs)
    engine = Engine(fused, graphs, getattr(torch, gumbel.state), matmul_type(device), process_group)

    room = 0  # a CPU has the page cache
    if on_gpu and batches:
        per_weight = WHOLE_BYTES_PER_WEIGHT + SHARED_BYTES_PER_WEIGHT // process_group.size
        per_weight += (schedule.draws > 1) * SUMS_BYTES_PER_WEIGHT // process_group.size
        room = free_bytes(device) - per_weight * weights - 2 * pass_bytes(device)
    sequences = sorted({*held_out, *(sequence for batch in batches for sequence in batch)})
    compiled = long if settings.compile == "auto" else settings.compile
    if compiled and settings.compile == "auto":
        torch._dynamo.config.suppress_errors = True  # what can't be compiled runs as it is
    batch = len(process_group.share(schedule.draw_batch))
    return engine, Workspace(device, sequences, batch, folder, room, compiled, gumbel.loss)
