"""Time training and GPTQ beside plain PyTorch and the matmul limit, and check the kernels.

The layers are shaped like those of Llama-3.1-8B and Qwen3-30B-A3B, at 2 bits. That needs a GPU of
80 GB and 10 GB in TMPDIR. `--small` runs the same code on tiny layers, and a CPU will do with
TRITON_INTERPRET=1: it shows that the benchmark works, and its times mean nothing.
"""

import argparse
import gc
import hashlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as distributed
from workloads import BLOCK, EXPERTS, FULL, GRID, MLP, NORMED_MLP, SMALL, Workloads

from gsqflow import display
from gsqflow.config.recipe import Gptq
from gsqflow.device import choose_device, matmul_type
from gsqflow.formats.uniform import Uniform
from gsqflow.jobs.meeting import ENVIRONMENT
from gsqflow.methods.gptq.experts import solve_stack
from gsqflow.methods.gptq.inverse_hessian import correct_drift, invert_hessian, pull_of
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.methods.gsq.step import Step
from gsqflow.methods.gsq.trained_linear import Engine, TrainedLinear
from gsqflow.methods.kernel_checks import TOLERANCE, kernel_errors
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup
from gsqflow.training.triton_support import triton_obstacle

SAME_BYTES = "Two runs give the same bytes, however their steps are fed and launched"
Row = tuple[str, str, bool]  # a target, what was measured, and whether that meets it


@dataclass(frozen=True)
class Steps:
    seconds: float
    peak_bytes: int  # on a GPU
    digest: str
    loss: float


def seconds(
    function: Callable[[], object], device: torch.device, warm_up: int = 1, repeats: int = 1
) -> float:
    """Return the mean time of calls in a row, with no wait between them, as in training."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    for _ in range(warm_up):
        function()
    started = now()
    for _ in range(repeats):
        function()
    return (now() - started) / repeats


def matmul_rate(work: Workloads) -> float:
    """Return operations a second on the MLP's shapes, run for long enough to heat the chip."""
    weight = next(iter(work.weights(MLP).values())).to(matmul_type(work.device))
    rows = torch.randn(8 * work.sizes.length, weight.shape[1], device=work.device).to(weight.dtype)
    times = [
        seconds(lambda: rows @ weight.T, work.device, repeats=100)
        for _ in range(work.sizes.repeats)
    ]
    return 2 * len(rows) * weight.numel() / statistics.median(times)


def fast(work: Workloads, process_group: ProcessGroup = SINGLE_PROCESS) -> Engine:
    return Engine(
        fused=True,
        state=torch.bfloat16,
        weights=matmul_type(work.device),
        process_group=process_group,
    )


def time_steps(
    work: Workloads, part: str, engine: Engine, resident: bool = True, compiled: bool = True
) -> Steps:
    on_gpu = work.device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    # Streaming loads ahead, so it is only timed fairly while further steps are to come.
    with work.trainer(
        part, work.sizes.warm_up + 2 * work.sizes.repeats, engine, resident, compiled and on_gpu
    ) as trainer:
        trainer.begin()
        taken = seconds(trainer.step, work.device, work.sizes.warm_up, work.sizes.repeats)
        digest = hashlib.sha256()
        for tensor in trainer.result().tensors().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        loss = float(trainer.state.curves()["training_loss"].mean())
    return Steps(
        taken, torch.cuda.max_memory_allocated() if on_gpu else 0, digest.hexdigest(), loss
    )


def time_sampling(work: Workloads, part: str, engine: Engine) -> float:
    """Time all of a step but its objective: sampling, the gradient by the logits, and Lion."""
    weights, starts = work.start(part)
    linears = [TrainedLinear(weights[name], starts[name], engine, 0) for name in weights]
    gradients = [torch.randn_like(each.codes, dtype=torch.float32) for each in weights.values()]
    step = Step(work.schedule(1), SINGLE_PROCESS, work.device)

    def run() -> None:
        for linear, gradient in zip(linears, gradients, strict=True):
            linear.sample(step)
            linear.update(linear.reduce_scatter(gradient), step, step.values[2])

    return seconds(run, work.device, repeats=work.sizes.repeats)


def time_gptq(work: Workloads, part: str, fused: bool) -> float:
    """Time all that follows the Hessians: factorizing, the drift, the scales and the codes."""
    weights, group_size = work.weights(part), work.sizes.group_size
    if part == MLP:
        gate, up, down = (weights[f"mlp.{name}_proj"] for name in ("gate", "up", "down"))
        weights = {"gate_up": torch.cat([gate, up]), "down": down}
    sums = {}
    for name, weight in weights.items():
        count, width = len(weight) if part == EXPERTS else 1, weight.shape[-1]
        inputs = torch.randn(count, 2 * width, width, device=work.device)
        sums[name] = inputs.mT @ inputs

    def run() -> None:
        for name, weight in weights.items():
            scheme, solver = Uniform(GRID, group_size, torch.bfloat16), Solver(Gptq(), fused=fused)
            own = sums[name]
            if part == EXPERTS:
                solve_stack(
                    weight, own, len(weight) * [10**6], scheme, solver, len(weight) * [name]
                )
            else:
                inverse = invert_hessian(own[0], 0.01)
                pull = pull_of(weight, torch.zeros_like(own[0]))
                gptq(correct_drift(weight, pull, inverse, 0.5), inverse, scheme, solver)

    return seconds(run, work.device)


def time_team(work: Workloads, size: int) -> Steps:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_member, (work, size, results), size)
    return Steps(*results.get())


def _member(
    rank: int, work: Workloads, size: int, results: "SimpleQueue[tuple[float, int, str, float]]"
) -> None:
    work = replace(work, device=choose_device(work.device.type, rank))
    store = distributed.FileStore(str(work.folder / "store"), size)
    backend = "cpu:gloo,cuda:nccl" if work.device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    steps = time_steps(work, BLOCK, fast(work, ProcessGroup(rank, size)), resident=False)
    if rank == 0:
        results.put(astuple(steps))
    distributed.destroy_process_group()


def measure(work: Workloads) -> list[Row]:
    """Print the times, and return the targets."""
    work.prepare()
    rate, ours = matmul_rate(work), fast(work)
    plain = Engine(weights=ours.weights)
    table = display.table("milliseconds", "plain PyTorch", "gsqflow", "matmul limit", "peak memory")

    def add(
        name: str, slow: float | None, quick: float, limit: float | None = None, peak: int = 0
    ) -> None:
        times = ("" if each is None else f"{1000 * each:,.1f}" for each in (slow, quick, limit))
        table.add_row(name, *times, display.size(peak) if peak else "")
        print(f"Timed {name}", file=sys.stderr)

    limits = {part: work.operations(part) / rate for part in (MLP, NORMED_MLP, EXPERTS, BLOCK)}
    slow, held, streamed, sampling, solving = {}, {}, {}, {}, {}
    for part, limit in limits.items():
        slow[part] = time_steps(work, part, plain, compiled=False)
        held[part], streamed[part] = (time_steps(work, part, ours, each) for each in (True, False))
        add(f"{part}: a step", slow[part].seconds, held[part].seconds, limit, held[part].peak_bytes)
        add(
            f"{part}: a step, streamed",
            None,
            streamed[part].seconds,
            limit,
            streamed[part].peak_bytes,
        )
        if part in (MLP, EXPERTS):
            sampling[part], solving[part] = (
                time_sampling(work, part, ours),
                time_gptq(work, part, True),
            )
            add(
                f"{part}: sampling, gradient and Lion",
                time_sampling(work, part, plain),
                sampling[part],
            )
            add(f"{part}: GPTQ", time_gptq(work, part, False), solving[part])
    default = time_steps(work, BLOCK, replace(ours, state=torch.float32), resident=False)
    add("block: streamed, float32 state", None, default.seconds, limits[BLOCK], default.peak_bytes)

    short, digests = replace(work, sizes=replace(work.sizes, batch=1)), set()
    for graphs in (False, True) if work.device.type == "cuda" else (False,):
        steps = time_steps(short, BLOCK, replace(ours, graphs=graphs), compiled=False)
        add(
            f"block: one sequence{', as a graph' * graphs}",
            None,
            steps.seconds,
            short.operations(BLOCK) / rate,
        )
        digests.add(steps.digest)
    if (size := torch.cuda.device_count() if work.device.type == "cuda" else 2) > 1:
        process_group = time_team(work, size)
        add(
            f"block: streamed, in {size} processes",
            None,
            process_group.seconds,
            limits[BLOCK] / size,
            process_group.peak_bytes,
        )

    display.console().print(table)
    name = torch.cuda.get_device_name() if work.device.type == "cuda" else "a CPU"
    print(f"On {name}, with torch {torch.__version__}. Matmuls ran at {rate / 1e12:.3g} TFLOP/s.")
    over = max(held[part].seconds / limits[part] for part in (MLP, NORMED_MLP))
    streaming = streamed[MLP].seconds / held[MLP].seconds - 1
    apart = max(abs(held[part].loss / slow[part].loss - 1) for part in limits)
    same = all(held[part].digest == streamed[part].digest for part in limits) and len(digests) == 1
    peak = default.peak_bytes
    return [
        ("An MLP step takes at most 1.2 times its matmul limit", f"{over:.2f}", over <= 1.2),
        (
            "Its sampling, gradient and Lion take at most 5 ms",
            f"{1000 * sampling[MLP]:.1f} ms",
            sampling[MLP] <= 0.005,
        ),
        ("Its GPTQ takes at most 2 s", f"{solving[MLP]:.1f} s", solving[MLP] <= 2),
        ("Streaming adds at most 10%", f"{streaming:.0%}", streaming <= 0.1),
        ("A whole block trains in under 40 GB", display.size(peak), peak < 40e9),
        ("The kernels' losses are within 3% of the plain path's", f"{apart:.1%}", apart < 0.03),
        (SAME_BYTES, "", same),
    ]


def kernel_targets(device: torch.device) -> list[Row]:
    return [
        (f"The kernels for {name} match the plain path", f"{error:.1e}", error <= TOLERANCE)
        for name, error in kernel_errors(device).items()
    ]


def report(targets: dict[str, bool]) -> int:
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':<7}{target}")
    return int(not all(targets.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the targets to this file")
    options, device = parser.parse_args(), choose_device("auto")
    if device.type == "cpu" and not options.small:
        sys.exit("The full sizes need a CUDA GPU, and torch finds none. Try --small.")
    if reason := triton_obstacle(device):
        sys.exit(f"Triton can't be timed: {reason}.")
    os.environ.update(ENVIRONMENT)
    rows = kernel_targets(device)
    with TemporaryDirectory() as folder:
        timed = measure(Workloads(SMALL if options.small else FULL, Path(folder), device))
    rows += [row for row in timed if row[0] == SAME_BYTES or not options.small]
    if options.json:
        options.json.write_text(json.dumps(rows))
    return report({f"{target}  {figure}": met for target, figure, met in rows})


if __name__ == "__main__":
    with display.plain_errors():
        sys.exit(main())
