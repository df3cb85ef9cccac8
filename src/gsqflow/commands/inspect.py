"""`gsqflow inspect`: what a result holds."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import Tensor

from gsqflow import display
from gsqflow.api import Run
from gsqflow.config.groups import in_part
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.formats.lookup import weight_format
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.planning.graph.selection import Selection, select
from gsqflow.planning.graph.stage import ROUTED_TOKENS
from gsqflow.store.results import is_dropped, not_kept
from gsqflow.store.worklist import Worklist

SAMPLED_SEQUENCES = 32
LOUDEST_CHANNELS = 3
OUTLIER_NORM = 4.0  # in medians
CURVE_POINTS = 60
BARS = "▁▂▃▄▅▆▇█"


def gather(work: Worklist, selection: Selection) -> list[dict[str, Any]]:
    jobs, layer = select(work.plan, selection), selection.layer
    if layer is not None and selection.stage is None:
        # A whole layer shows what it has so far, its inputs included.
        whole = work.plan.inputs_of(layer), *jobs
        jobs = [job for job in whole if job in work.finished or job in work.damage] or jobs
    run = Run(work)
    return [_explain(run, work, job) for job in jobs]


def _explain(run: Run, work: Worklist, job: Job) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if job.declaration.output == ROUTED_TOKENS:
        raise GsqflowError("Routed tokens aren't kept. `--stage expert_gptq` counts each expert's.")
    folder = work.layout.folder(job)
    if job in work.finished and not _has_files(work, job):
        kept = work.finished[job].model_dump()
        kept["warnings"] += [str(not_kept(folder, work.finished[job]))]
        if job.declaration.trains and job.layer is not None:
            details = _losses(run, job, job.layer)
        return {"path": str(folder), "record": kept, "details": details}
    if job.makes_activations:
        details["streams"] = {}
        for name in run.streams(job.feeds_layer):
            stream = run.stream(job.feeds_layer, name)
            batches = map(stream.read, stream.passes(range(stream.shape[0])[:SAMPLED_SEQUENCES]))
            details["streams"][name] = {"shape": list(stream.shape)} | describe_activations(batches)
    elif job.stage == "tokenize":
        tokens = run.tokens(job.name.removeprefix("tokens/"))
        details["distinct_tokens"] = len(tokens.unique())
    elif job.stage in ("distill", "train"):
        curve = run.training(int(job.phase)) if job.phase else run.distillation()
        checks = curve.dropna(subset="held_out").itertuples()
        details["loss_curve"] = list(map(_finite, curve["loss"][1:]))
        details["held_out"] = {
            f"held-out loss after {c.step} steps": _finite(c.held_out) for c in checks
        }
        if "accuracy" in curve:
            scored = curve.dropna(subset="accuracy").itertuples()
            details["held_out"] |= {
                f"held-out accuracy after {c.step} steps": c.accuracy for c in scored
            }
    elif job.layer is not None and job.declaration.holds_layer_tensors:
        details = _explain_layer(run, work, job, job.layer)
    record = run.job_record(job)
    folder, _ = work.results.require(job, verify=not details)
    return {"path": str(folder), "record": record.model_dump(), "details": details}


def _has_files(work: Worklist, job: Job) -> bool:
    is_unwritten = job.stage == "hessian" and STATISTICS not in work.finished[job].files
    return not is_unwritten and not is_dropped(work.layout.folder(job))


def _explain_layer(run: Run, work: Worklist, job: Job, layer: int) -> dict[str, Any]:
    if job.stage == "hessian":
        tensors = run.tensors(layer, "hessian", phase=job.phase)
        damping = work.plan.config.recipe(layer).gptq.damping
        return {
            "inputs": {
                " ".join(names): describe_hessian(tensors[f"{names[0]}.hessian"], damping)
                for names in run.job_record(job).metrics["shared_inputs"]
            }
        }
    block = run.block(layer, job.stage, job.shard, job.phase)
    schemes = Schemes.of_layer(run.config, layer)
    experts = work.plan.spec.model.shape.experts_of(layer)
    module, linears = experts.module if experts else None, {}
    for name, weight in block.linears.items():
        # A shard's stacks are named within the module of the experts.
        scheme = schemes.of_packed(name if job.shard is None else f"{module}.{name}", module)
        linears[name] = weight_format(scheme, weight.shape[-1]).describe(weight)
    if not (role := job.declaration.initialized_by):
        return {"linears": linears}
    if not is_dropped(work.layout.folder(job.reads[role])):
        initial = run.block(layer, job.reads[role].stage, job.shard, job.phase)
        for name in initial.linears:
            if in_part(name, job.phase):
                linears[name]["flipped_share"] = block.flipped_share(initial, [name])
    return {"linears": linears} | _losses(run, job, layer)


def _losses(run: Run, job: Job, layer: int) -> dict[str, Any]:
    losses = run.losses(layer, job.shard, job.phase)["loss"]
    held_out = run.held_out_losses(layer, job.shard, job.phase).itertuples(index=False)
    return {
        "loss_curve": list(map(_finite, losses)),
        "held_out": {
            f"held-out loss after {step} steps": {"soft": _finite(soft), "hard": _finite(hard)}
            for step, soft, hard in held_out
        },
    }


def describe_activations(batches: Iterable[Tensor]) -> dict[str, Any]:
    lows, highs, norms, powers = [], [], [], []
    for batch in batches:
        lows.append(batch.min())
        highs.append(batch.max())
        norms.append(batch.norm(dim=-1).flatten())
        powers.append(batch.square().mean(1))
    norm, channels = torch.cat(norms), torch.cat(powers).mean(0).sqrt()
    loudest = channels.topk(min(LOUDEST_CHANNELS, len(channels)))
    return {
        "min": float(min(lows)),
        "max": float(max(highs)),
        "median_norm": float(norm.median()),
        "max_norm": float(norm.max()),
        "outlier_token_share": float((norm > OUTLIER_NORM * norm.median()).float().mean()),
        "median_channel_rms": float(channels.median()),
        "loudest_channels": loudest.indices.tolist(),
        "loudest_channel_rms": loudest.values.tolist(),
    }


def describe_hessian(hessian: Tensor, damping: float) -> dict[str, Any]:
    """A condition number is None where the matrix is singular."""
    eigenvalues = torch.linalg.eigvalsh(hessian.double()).clamp_min(0)
    low, high, total = float(eigenvalues[0]), float(eigenvalues[-1]), float(eigenvalues.sum())
    shift = damping * total / len(hessian)
    return {
        "width": len(hessian),
        "condition": high / low if low else None,
        "damped_condition": (high + shift) / (low + shift) if shift else None,
        # How many equally strong directions would spread the energy as widely.
        "effective_rank": total**2 / float(eigenvalues.square().sum()) if total else 0.0,
        "dead_inputs": int((hessian.diagonal() == 0).sum()),
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def show(results: list[dict[str, Any]]) -> None:
    console = display.console()
    for result in results:
        record, usage = result["record"], result["record"]["usage"]
        console.print(result["path"], style="bold")
        stored = sum(entry["size"] for entry in record["files"].values())
        console.print(
            f"  made in {display.duration(usage['seconds'])} on {usage['device']}, "
            f"with a peak of {display.size(usage['peak_memory'])}"
            + (f"; its files take {display.size(stored)}" if stored else "")
        )
        for title in ("settings", "figures", "warnings"):
            if record[title]:
                console.print(f"  {title}: {_cell(record[title])}")
        for title, detail in result["details"].items():
            _show_detail(console, title, detail)
        console.print()


def _show_detail(console: Console, title: str, detail: Any) -> None:
    if title == "loss_curve":
        if losses := [loss for loss in detail if loss is not None]:
            parts = np.array_split(losses, min(CURVE_POINTS, len(losses)))
            curve = _bars([part.mean() - min(losses) for part in parts])
            console.print(f"  training loss: {losses[0]:.4g} {curve} {losses[-1]:.4g}")
    elif isinstance(detail, dict):
        for name, metrics in detail.items():
            console.print(f"  {name}\n    {_cell(metrics)}")
    else:
        console.print(f"  {_cell({title: detail})}")


def _cell(value: Any, name: str = "") -> str:
    if name == "histogram":
        codes = list(value)
        return f"{codes[0]} {_bars(list(value.values()))} {codes[-1]}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {_cell(item, key)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.2%}" if name.endswith("share") else f"{value:.4g}"
    return "none" if value is None else str(value)


def _bars(heights: list[float]) -> str:
    top = max(heights) or 1
    return "".join(BARS[round(height / top * (len(BARS) - 1))] for height in heights)
