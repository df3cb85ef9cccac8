"""Time a whole run by stage, with its overhead and peak memory: pipeline.py OUTPUT COMMAND...

COMMAND must run one job at a time into the new folder OUTPUT. Download the model first.
"""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from gsqflow import display
from gsqflow.errors import GsqflowError
from gsqflow.store.output import look_at
from gsqflow.store.records import Usage
from gsqflow.store.status import read_status

SAMPLE_SECONDS = 5.0  # sampling takes time from the run; each job also records its exact peak


def memory_of(root: psutil.Process) -> int:
    """Add up a process tree, counting shared pages once where the system tells them apart."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def matmul_gflops(seconds: float = 3.0) -> float:
    """Shared machines vary by the hour, so a time means little without this."""
    matrix, started, count = torch.randn(1024, 1024), time.monotonic(), 0
    while (taken := time.monotonic() - started) < seconds:
        matrix @ matrix
        count += 1
    return count * 2 * 1024**3 / taken / 1e9


def timed_run(command: list[str]) -> tuple[float, int]:
    """Return the run's seconds, and the most memory seen in all its processes together."""
    started, peak = time.monotonic(), 0
    run = subprocess.Popen(command)
    while run.poll() is None:
        peak = max(peak, memory_of(psutil.Process(run.pid)))
        with suppress(subprocess.TimeoutExpired):
            run.wait(SAMPLE_SECONDS)
    if run.returncode:
        raise GsqflowError("The run failed.")
    return time.monotonic() - started, peak


def usage_by_stage(output: Path) -> dict[str, list[Usage]]:
    work, stages = look_at(output), defaultdict(list)
    for job in work.plan.jobs.values():
        if (status := read_status(work.layout, job)) and status.usage:
            stages[job.stage].append(status.usage)
    return stages


def report(stages: dict[str, list[Usage]], seconds: float, peak: int) -> None:
    table = display.table("", "jobs", "seconds", "share", "peak memory")

    def add(name: str, taken: float, jobs: str = "", memory: str = "") -> float:
        table.add_row(name, jobs, f"{taken:.1f}", f"{taken / seconds:.1%}", memory)
        return taken

    accounted = 0.0
    for stage, jobs in stages.items():
        computing = sum(job.seconds - job.loading_seconds for job in jobs)
        memory = display.size(max(job.peak_memory for job in jobs))
        accounted += add(stage, computing, str(len(jobs)), memory)
    accounted += add("model loading", sum(j.loading_seconds for js in stages.values() for j in js))
    add("Snakemake and imports", seconds - accounted)
    add("whole run", seconds, str(sum(map(len, stages.values()))), display.size(peak))
    display.console().print(table)


def main(output: Path, command: list[str]) -> None:
    if output.exists():
        raise GsqflowError(f"{output} exists, so the run would skip work. Move it away first.")
    before = matmul_gflops()
    seconds, peak = timed_run(command)
    report(usage_by_stage(output), seconds, peak)
    print(f"float32 matmuls: {before:.0f} GFLOP/s before the run, {matmul_gflops():.0f} after")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with display.plain_errors():
        main(Path(sys.argv[1]), sys.argv[2:])
