"""`gsqflow plan`: what a run will take, before anything is downloaded."""

from dataclasses import replace
from typing import Any

from gsqflow import display
from gsqflow.planning.cost.hardware import trial_notices
from gsqflow.planning.engines import engine_limits
from gsqflow.planning.graph.baseline import check_baseline_programs
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.notices import notices
from gsqflow.planning.resolve.size_target import size_lines
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store.verdict import disk_needs, disk_problems, memory_problems, time_problems
from gsqflow.store.worklist import Worklist

PASSING = {
    "activation_bytes": "activations at their peak",
    "checkpoint_bytes": "checkpoints at their peak",
    "cache_bytes": "one job's cache",
}


def gather(work: Worklist) -> dict[str, Any]:
    check_baseline_programs(work.pending)
    estimates = work.estimates()
    stages: list[dict[str, Any]] = []
    for stage in STAGES:
        if jobs := [job for job in work.plan.jobs.values() if job.stage == stage]:
            pending = [job for job in work.pending if job.stage == stage]
            stages.append(
                {
                    "stage": stage,
                    "jobs": len(jobs),
                    "to_run": len(pending),
                    "disk_bytes": estimates.lasting_bytes(pending),
                    "seconds": sum(map(estimates.seconds, pending)),
                    "gpu_memory_bytes": (gpu := max(map(estimates.gpu_memory_bytes, jobs))),
                    "host_memory_bytes": (host := max(map(estimates.host_memory_bytes, jobs))),
                    "memory_bytes": max(gpu, host),
                }
            )
    config, machine, disk = work.plan.config, estimates.machine, disk_needs(work)
    disk = replace(disk, free=config.hardware.disk or disk.free)
    problems = [*memory_problems(work, estimates), *disk_problems(work, disk)]
    problems += time_problems(work, estimates)
    said = [*work.notices, *notices(work.plan), *trial_notices(config, machine.on_gpu)]
    return {
        "model": work.plan.config.model,
        "output": str(work.layout.root),
        "pins": work.plan.spec.pins,
        "layers": work.plan.spec.model.shape.layers,
        "quantized_layers": len(work.plan.layers),
        "stages": stages,
        "jobs_to_run": len(work.pending),
        "activation_bytes": estimates.activation_bytes(work.pending),
        "checkpoint_bytes": estimates.checkpoint_bytes(work.pending),
        "cache_bytes": max(map(estimates.cache_bytes, work.pending), default=0),
        "disk_bytes": disk.needed,
        "free_bytes": disk.free,
        "fits": not problems,
        "problems": problems,
        "seconds": sum(stage["seconds"] for stage in stages),
        "machine": {
            "on_gpu": machine.on_gpu,
            "gpu_memory_bytes": machine.gpu_memory if machine.on_gpu else None,
            "host_memory_bytes": machine.host_memory,
            "tflops": machine.speed(machine.on_gpu) / 1e12,
            "disk_speed": machine.disk_speed,
        },
        "memory_bytes": max(stage["memory_bytes"] for stage in stages),
        "base_model_bytes": estimates.sizes.original_bytes,
        "model_bytes": estimates.sizes.model_bytes,
        "export_bytes": {n: estimates.sizes.export_bytes[n] for n in work.plan.config.export},
        "bits_per_weight": estimates.sizes.bits_per_weight,
        "size_range": _size_range(work.plan.spec),
        "notice": "\n".join(said) or None,
        "engine_limits": engine_limits(work.plan),
    }


def _size_range(spec: Spec) -> dict[str, Any] | None:
    if not (sizes := spec.size_range):
        return None
    return {
        "target_bytes": spec.config.target_bytes,
        "least_bytes": sizes.least_bytes,
        "greatest_bytes": sizes.greatest_bytes,
        "lines": size_lines(spec.config, sizes),
    }


def show(plan: dict[str, Any]) -> None:
    size, console = display.size, display.console()
    console.print(
        f"{plan['model']} -> {plan['output']}: "
        f"{plan['quantized_layers']} of {plan['layers']} layers, "
        f"{plan['jobs_to_run']} jobs to run\n"
    )
    headings = "stage", "jobs", "to run", "time", "GPU memory", "host memory", "new on disk"
    table = display.table(*headings)
    for row in plan["stages"]:
        time = display.duration(row["seconds"]) if row["to_run"] else ""
        counts = str(row["jobs"]), str(row["to_run"]), time
        sizes = row["gpu_memory_bytes"], row["host_memory_bytes"], row["disk_bytes"]
        table.add_row(row["stage"], *counts, *(size(each) if each else "" for each in sizes))
    for name, label in PASSING.items():
        if plan[name]:
            table.add_row(label, "", "", "", "", "", size(plan[name]))
    console.print(table)
    exports = ", ".join(f"{name} {size(each)}" for name, each in plan["export_bytes"].items())
    console.print(
        f"\nTime: {duration(plan['seconds'])}, one job at a time\n"
        f"Machine: {_described(plan['machine'])}\n"
        f"Disk: {size(plan['disk_bytes'])} needed, {size(plan['free_bytes'])} free\n"
        f"Model: {size(plan['base_model_bytes'])} -> {size(plan['model_bytes'])}, "
        f"{plan['bits_per_weight']:.3f} bits per quantized weight\n"
        f"Exports: {exports}\n"
        "These are projections from the model's config.json. `hardware` describes another machine."
    )
    if plan["size_range"]:
        console.print("\n".join(plan["size_range"]["lines"]))
    for limit in plan["engine_limits"]:
        console.print(limit)
    if plan["notice"]:
        console.print(plan["notice"], style="yellow")
    if plan["problems"]:
        console.print("\n  ".join(["\nThe run doesn't fit:", *plan["problems"]]), style="red")
    else:
        console.print("\nThe run fits.", style="green")


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"


def _described(machine: dict[str, Any]) -> str:
    def size(name: str) -> str:
        return display.size(machine[name]) if machine[name] else "unchecked"

    device = f"a GPU ({size('gpu_memory_bytes')})" if machine["on_gpu"] else "a CPU"
    return (
        f"{device} at {machine['tflops']:.3g} TFLOP/s, the host's memory "
        f"({size('host_memory_bytes')}), and a disk at {size('disk_speed')}/s"
    )
