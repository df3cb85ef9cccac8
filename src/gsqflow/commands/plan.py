"""`gsqflow plan`: what a run will take, before anything is downloaded."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from gsqflow import display
from gsqflow.commands.advice import cuts, fitting_changes, savings
from gsqflow.commands.measuring import measure_if_unknown
from gsqflow.config.defaults import Values
from gsqflow.config.loading import with_changes
from gsqflow.planning.cost.hardware import trial_notices
from gsqflow.planning.cost.job_groups import job_groups, requested_minutes
from gsqflow.planning.cost.written_text import written_text_notices
from gsqflow.planning.engines import engine_limits
from gsqflow.planning.graph.baseline import check_baseline_programs
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.texts import streaming_jobs
from gsqflow.planning.notices import notices
from gsqflow.planning.resolve.size_target import size_lines
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store.output import open_sweep, plan_all, survey_all
from gsqflow.store.survey import FOR_A_PLAN
from gsqflow.store.verdict import Problem, planned_disk, problems_of
from gsqflow.store.worklist import Worklist

PASSING = {
    "activation_bytes": "activations at their peak",
    "checkpoint_bytes": "checkpoints at their peak",
    "cache_bytes": "one job's cache",
}
SPEED_SOURCES = {
    "measured": "as measured",
    "stated": "as stated",
    "guessed": "which is a guess that `hardware.tflops` replaces",
}


def plan_source(
    path: Path | None, values: Values, variant: str | None
) -> dict[str, dict[str, Any]]:
    """Project each variant of a config file, of an output folder, or of `values` alone."""

    def works_with(changes: Values) -> dict[str, Worklist]:
        if path:
            return plan_all(path, variant, with_changes(values, changes))
        return survey_all(open_sweep([], with_changes(values, changes)), FOR_A_PLAN, variant)

    works = works_with({})
    measure_if_unknown(work.plan.config for work in works.values())
    plans = gather_all(works)
    if (problems := problems_of(works.values())) and not (path and path.is_dir()):
        config = next(iter(works.values())).plan.config
        options = [*savings(config), *cuts(config)]
        advice = fitting_changes(problems, options, lambda c: problems_of(works_with(c).values()))
        plans = {name: plan | {"advice": advice} for name, plan in plans.items()}
    return plans


def gather_all(works: Mapping[str, Worklist]) -> dict[str, dict[str, Any]]:
    """Each variant's projection has the verdict and the totals of all."""
    every, problems = list(works.values()), problems_of(works.values())
    total = {"variants": len(every), "disk_bytes": planned_disk(every).needed}
    total |= {"seconds": round(pending_seconds(every))}
    return {name: _projection(work, problems) | {"total": total} for name, work in works.items()}


def gather(work: Worklist) -> dict[str, Any]:
    return gather_all({"": work})[""]


def pending_seconds(works: Sequence[Worklist]) -> float:
    """A result that variants share counts once."""
    by_key: dict[str, float] = {}
    for work in works:
        estimates = work.estimates()
        by_key |= {job.key: estimates.seconds(job) for job in work.pending}
    return sum(by_key.values())


def _projection(work: Worklist, problems: list[Problem]) -> dict[str, Any]:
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
    config, machine, disk = work.plan.config, estimates.machine, planned_disk([work])
    said = [*work.notices, *notices(work.plan), *trial_notices(config, machine.on_gpu)]
    said += written_text_notices(work.pending, estimates)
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
        "problems": [problem.text for problem in problems],
        "advice": None,
        "seconds": sum(stage["seconds"] for stage in stages),
        "machine": {
            "on_gpu": machine.on_gpu,
            "gpu_memory_bytes": machine.gpu_memory if machine.on_gpu else None,
            "host_memory_bytes": machine.host_memory,
            "tflops": machine.speed(machine.on_gpu) / 1e12,
            "speed_source": machine.speed_source,
            "disk_speed": machine.disk_speed,
        },
        "slurm": None if machine.jobs_at_once else _requests(work),
        "memory_bytes": max(stage["memory_bytes"] for stage in stages),
        "base_model_bytes": estimates.sizes.original_bytes,
        "model_bytes": estimates.sizes.model_bytes,
        "export_bytes": {n: estimates.sizes.export_bytes[n] for n in work.plan.config.export},
        "bits_per_weight": estimates.sizes.bits_per_weight,
        "size_range": _size_range(work.plan.spec),
        "notice": "\n".join(said) or None,
        "engine_limits": engine_limits(work.plan),
    }


def _requests(work: Worklist) -> dict[str, Any]:
    estimates, config = work.estimates(), work.plan.config
    local = set(streaming_jobs(work.pending))
    groups = [group for group in job_groups(work.pending, estimates) if group[0] not in local]
    minutes = (requested_minutes(g, estimates) * max(j.gpus(config) for j in g) for g in groups)
    return {"allocations": len(groups), "gpu_hours": sum(minutes) / 60}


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
    if slurm := plan["slurm"]:
        console.print(
            f"Slurm: {slurm['allocations']} allocations, which ask for "
            f"{slurm['gpu_hours']:.1f} GPU hours"
        )
    if plan["size_range"]:
        console.print("\n".join(plan["size_range"]["lines"]))
    for limit in plan["engine_limits"]:
        console.print(limit)
    if plan["notice"]:
        console.print(plan["notice"], style="yellow")


def show_all(plans: Sequence[dict[str, Any]]) -> None:
    """Show each variant's projection, and then the verdict on them all."""
    console, last = display.console(), plans[-1]
    for plan in plans:
        show(plan)
        console.print()
    if (total := last["total"])["variants"] > 1:
        console.print(
            f"All {total['variants']} variants: {duration(total['seconds'])}, and "
            f"{display.size(total['disk_bytes'])} of disk"
        )
    if last["fits"]:
        console.print("The run fits.", style="green")
        return
    console.print("\n  ".join(["The run doesn't fit:", *last["problems"]]), style="red")
    if last["advice"]:
        pairs = (f"{key}={_in_braces(value)}" for key, value in last["advice"].items())
        console.print(f"It fits with --config {shlex.join(pairs)}", soft_wrap=True)
    else:
        console.print("No saving that was tried is enough.")


def _in_braces(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"


def _described(machine: dict[str, Any]) -> str:
    def size(name: str) -> str:
        return display.size(machine[name]) if machine[name] else "unchecked"

    device = f"a GPU ({size('gpu_memory_bytes')})" if machine["on_gpu"] else "a CPU"
    return (
        f"{device} at {machine['tflops']:.3g} TFLOP/s, {SPEED_SOURCES[machine['speed_source']]}; "
        "the host's memory "
        f"({size('host_memory_bytes')}); and a disk at {size('disk_speed')}/s"
    )
