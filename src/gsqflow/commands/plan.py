"""`gsqflow plan`: what a run will take, before anything is downloaded."""

from typing import Any

from gsqflow import display
from gsqflow.pipeline.estimates import Estimates
from gsqflow.pipeline.loaders import notices
from gsqflow.pipeline.stages import STAGES
from gsqflow.store.disk import disk_needs
from gsqflow.store.worklist import Worklist


def gather(work: Worklist) -> dict[str, Any]:
    estimates = Estimates(work.plan)
    stages: list[dict[str, Any]] = []
    for stage in STAGES:
        if jobs := [job for job in work.plan.jobs.values() if job.stage == stage]:
            pending = [job for job in work.pending if job.stage == stage]
            stages.append(
                {
                    "stage": stage,
                    "jobs": len(jobs),
                    "to_run": len(pending),
                    "disk_bytes": sum(map(estimates.result_bytes, pending)),
                    "memory_bytes": max(map(estimates.memory_bytes, jobs)),
                }
            )
    disk = disk_needs(work)
    return {
        "model": work.plan.config.model,
        "output": str(work.layout.root),
        "edition": work.plan.config.edition,
        "layers": work.plan.spec.model.shape.layers,
        "quantized_layers": len(work.plan.layers),
        "stages": stages,
        "jobs_to_run": len(work.pending),
        "activation_bytes": estimates.activation_bytes(work.pending),
        "checkpoint_bytes": estimates.checkpoint_bytes(work.pending),
        "cache_bytes": max(map(estimates.cache_bytes, work.pending), default=0),
        "disk_bytes": disk.needed,
        "free_bytes": disk.free,
        "fits": disk.fits,
        "memory_bytes": max(stage["memory_bytes"] for stage in stages),
        "base_model_bytes": work.plan.sizes.base_model_bytes,
        "model_bytes": work.plan.sizes.model_bytes,
        "export_bytes": {n: work.plan.sizes.export_bytes[n] for n in work.plan.config.export},
        "bits_per_weight": work.plan.sizes.bits_per_weight,
        "notice": "\n".join(notices(work.plan)) or None,
    }


def show(plan: dict[str, Any]) -> None:
    size, console = display.size, display.console()
    console.print(
        f"{plan['model']} -> {plan['output']}: "
        f"{plan['quantized_layers']} of {plan['layers']} layers, "
        f"{plan['jobs_to_run']} jobs to run\n"
    )
    table = display.table("stage", "jobs", "to run", "new on disk", "memory of a job")
    for row in plan["stages"]:
        disk = size(row["disk_bytes"]) if row["disk_bytes"] else ""
        counts = str(row["jobs"]), str(row["to_run"])
        table.add_row(row["stage"], *counts, disk, size(row["memory_bytes"]))
    table.add_row("activations at their peak", "", "", size(plan["activation_bytes"]), "")
    table.add_row("checkpoints at their peak", "", "", size(plan["checkpoint_bytes"]), "")
    if plan["cache_bytes"]:
        table.add_row("one training job's cache", "", "", size(plan["cache_bytes"]), "")
    console.print(table)
    verdict = "" if plan["fits"] else ", so the run would be refused"
    exports = ", ".join(f"{name} {size(each)}" for name, each in plan["export_bytes"].items())
    console.print(
        f"\nDisk: {size(plan['disk_bytes'])} needed, {size(plan['free_bytes'])} free{verdict}\n"
        f"Model: {size(plan['base_model_bytes'])} -> {size(plan['model_bytes'])}, "
        f"{plan['bits_per_weight']:.3f} bits per quantized weight\n"
        f"Exports: {exports}\n"
        f"Defaults: edition {plan['edition']}\n"
        "These are projections from the model's config.json. "
        "A job that has a GPU needs most of its memory there."
    )
    if plan["notice"]:
        console.print(plan["notice"], style="yellow")
