"""What the report and the model card say."""

import json
from collections import defaultdict
from statistics import median
from typing import Any

from gsqflow import display
from gsqflow.config.evaluation import CALIBRATION
from gsqflow.evaluation.tasks import SUBJECTS
from gsqflow.export.paths import EXPORT_PATHS, export_paths
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.result_files import SAMPLES
from gsqflow.planning.notices import notices
from gsqflow.report import weights
from gsqflow.report.recipe import local_sources, public_text_name
from gsqflow.store.metrics import describe_score, task_rows
from gsqflow.store.overview import overview
from gsqflow.store.worklist import Worklist

Row = tuple[str, ...]
TEXT_COLUMNS = ("text", "tokens", "mean KL", "99th percentile", "99.9th", "top-1 agreement")
FAULTS = {"looping": "Answers that loop", "unstopped": "Answers that don't stop"}
NOT_KEPT = {
    "gptq": "Training didn't lower the held-out loss, and wasn't kept.",
    "file": "The file's own weights had the lowest held-out loss, and were kept.",
}


def scored_export(work: Worklist) -> str:
    """Return the format that gives the run's scores."""
    return next(iter(export_paths(work.plan.config.export)))


def export_sizes(work: Worklist, export: str) -> dict[str, Any]:
    """The export's own metrics count only what the run made, and a refined file holds more."""
    metrics = work.finished[work.plan.jobs["export"]].metrics
    if export != "gguf":
        return metrics
    own = metrics | metrics["gguf"]
    if work.plan.config.init_gguf and (
        held := weights.quantized_matrices(weights.exported_header(work))
    ):
        types, bits = dict.fromkeys(map(weights.type_name, held)), weights.bits_per_weight(held)
        return own | {"types": types, "bits_per_weight": bits, "least_bits_per_weight": None}
    return own


def export_scores(work: Worklist, export: str | None) -> dict[str, Any]:
    metrics = work.finished[work.plan.jobs["evaluate"]].metrics
    return metrics | metrics.get("exports", {}).get(export, {})


def size_rows(work: Worklist, export: str | None = None) -> list[Row]:
    """Return the sizes of one export format, or by default of the one that is scored."""
    if not (record := work.finished.get(work.plan.jobs["export"])):
        return []
    metrics, shown = record.metrics, export or scored_export(work)
    rows: list[Row] = []
    if export != "dense":
        own = export_sizes(work, shown)
        rows.append(("Size", *(display.size(own[k]) for k in ("base_model_bytes", "model_bytes"))))
        rows.append(("Bits per quantized weight", "", f"{own['bits_per_weight']:.3f}"))
        if (least := own.get("least_bits_per_weight")) and least < own["bits_per_weight"]:
            rows.append(("The same at the grid's own width", "", f"{least:.3f}"))
    if "gguf" in metrics and export in (None, "gguf"):
        gguf = export_sizes(work, "gguf")
        if gguf["types"]:
            rows.append(("GGUF types", "", ", ".join(map(str.upper, gguf["types"]))))
        if shown != "gguf":
            rows.append(("Size as GGUF", "", display.size(gguf["model_bytes"])))
    if work.plan.config.init_gguf:
        return [*rows, ("Layers refined", "", f"{_refined_layers(work)} of {metrics['layers']}")]
    quantized = f"{metrics['quantized_layers']} of {metrics['layers']}"
    return [*rows, ("Layers quantized", "", quantized)]


def _refined_layers(work: Worklist) -> int:
    """Count those whose weights in the export aren't the file's own."""
    packs = (each.metrics for job, each in work.finished.items() if job.stage == "pack")
    return 0 if is_a_copy(work) else sum(each.get("kept") != "file" for each in packs)


def is_a_copy(work: Worklist) -> bool:
    """Whether refining was no better, so that the export is the file that it began with."""
    job = work.plan.jobs.get("compare")
    return job in work.finished and work.finished[job].metrics["kept"] == "file"


def quality_rows(work: Worklist, export: str | None = None) -> list[Row]:
    """Return a label, and the original's and the export's figure, for each that is known."""
    rows = size_rows(work, export)
    if scored := work.finished.get(work.plan.jobs["evaluate"]):
        each = scored.metrics.get("exports", {})
        scores = export_scores(work, export)
        rows.append(
            ("Perplexity", f"{scores['base_perplexity']:.2f}", f"{scores['perplexity']:.2f}")
        )
        rows.append(("KL to the original", "", f"{scores['kl']:.4f}"))
        if export is None:
            others = list(each.items())[1:]
            rows += [
                (f"KL of {EXPORT_PATHS[name]}", "", f"{own['kl']:.4f}") for name, own in others
            ]
        if "start_kl" in scores:
            rows.append(("Perplexity before refining", "", f"{scores['start_perplexity']:.2f}"))
            rows.append(("KL before refining", "", f"{scores['start_kl']:.4f}"))
        if is_a_copy(work):
            rows.append(("Refining was no better, so this is", "", "a copy of the file"))
        rows.append(("Top-1 agreement", "", f"{scores['top1_agreement']:.1%}"))
        if export in (None, scored_export(work)) and (replies := scored.metrics.get("replies")):
            for fault, label in FAULTS.items():
                counts = (f"{replies[who][fault]} of {replies['count']}" for who in SUBJECTS)
                rows.append((label, *counts))
    for row in task_rows(work.finished):
        rows.append((task_label(row), *(describe_score(row, subject) for subject in SUBJECTS)))
    return rows


def text_rows(work: Worklist) -> list[Row]:
    """Return the scores on each text. Results of earlier releases have only a mean."""
    record = work.finished.get(work.plan.jobs["evaluate"])
    if not record or "kl_p99" not in record.metrics:
        return []
    rows: list[Row] = []
    for name, own in [
        (record.metrics["text"], record.metrics),
        *record.metrics.get("texts", {}).items(),
    ]:
        is_part = own["tokens"] < own["windows"] * own["length"]
        label = "held-out calibration" if name == CALIBRATION else name
        error = "" if own["kl_stderr"] is None else f" ± {own['kl_stderr']:.4f}"
        rows.append(
            (
                label + " (answers)" * is_part,
                f"{own['tokens']:,}",
                f"{own['kl']:.4f}{error}",
                *(f"{own[key]:.3f}" for key in ("kl_p99", "kl_p999")),
                f"{own['top1_agreement']:.1%}",
            )
        )
    return rows


def stock_files(work: Worklist) -> list[dict[str, Any]]:
    """Return the sizes and scores of the baseline's files, once there are ours to go with them."""
    job = work.plan.jobs.get("baseline")
    is_scored = job in work.finished and work.plan.jobs["evaluate"] in work.finished
    return work.finished[job].metrics["files"] if job and is_scored else []


def task_label(row: dict[str, Any]) -> str:
    count = f", {row['questions']} questions" if row["questions"] else ""
    return f"{row['task']}: {row['metric']}{count}"


def bytes_by_type(work: Worklist) -> dict[str, dict[str, int]]:
    """Return those of each quantized export, by its path."""
    if not (record := work.finished.get(work.plan.jobs["export"])):
        return {}
    found, paths = {}, export_paths(work.plan.config.export)
    if path := paths.get("hf"):
        found[f"{path}/"] = weights.folder_bytes_by_type(weights.export_folder(work) / path)
    if path := paths.get("gguf"):
        header, size = weights.exported_header(work), record.files[path].size
        found[path] = weights.gguf_bytes_by_type(header, size)
    return found


def gain_rows(work: Worklist) -> list[Row]:
    """Return what each step took off a layer's held-out error, as the median over the layers."""
    packs = (each.metrics for job, each in work.finished.items() if job.stage == "pack")
    if not (layers := [each for each in packs if each.get("rounded_loss") and each["gptq_loss"]]):
        return []

    def share(name: str, of: str) -> float:
        """A layer that wasn't trained stays at its initialization."""
        return float(median((each[name] or each["gptq_loss"]) / each[of] for each in layers))

    gains = {
        "The initialization lowers the error of plain rounding by": share(
            "gptq_loss", "rounded_loss"
        ),
        "Training lowers the initialization's error by": share("trained_loss", "gptq_loss"),
    }
    if all(each.get("file_loss") for each in layers):
        gains["What was kept lowers the error of the file's own weights by"] = median(
            each[f"{each['kept']}_loss"] / each["file_loss"] for each in layers
        )
    inherited = median((each["inherited_loss"] or 0) / each["gptq_loss"] for each in layers)
    kept = [each["kept"] for each in layers]
    return [
        *((label, f"{1 - left:.1%}") for label, left in gains.items()),
        ("The share of the initialization's error that is inherited", f"{min(1, inherited):.1%}"),
        ("Layers whose training was kept", f"{kept.count('trained')} of {len(kept)}"),
    ]


def measured_on(work: Worklist, public: bool = False) -> str:
    """A `public` statement names no local file."""
    if not (scored := work.finished.get(work.plan.jobs["evaluate"])):
        return ""
    count, length = scored.metrics["windows"], scored.metrics["length"]
    windows = f"{count} window{'' if count == 1 else 's'} of {length} tokens"
    text = scored.metrics["text"]
    if public:
        text = public_text_name(work.plan.config.eval, local_sources(work.plan.spec))
    is_part = scored.metrics.get("tokens", count * length) < count * length
    answers = " Questions aren't scored, only their answers." * is_part
    return f"Measured on {text}: {windows}, unseen in calibration.{answers}"


def in_llama_cpp(work: Worklist) -> str | None:
    """Say whether the GGUF file was run there, and how that went."""
    record = work.finished.get(work.plan.jobs["evaluate"])
    if not record or "gguf" not in work.plan.config.export:
        return None
    if not (checked := record.metrics.get("llama_cpp")):
        return (
            "The file wasn't checked in llama.cpp. With llama-perplexity on PATH, "
            "`gsqflow rerun CONFIG --stage evaluate` does that."
        )
    if checked["problem"]:
        return f"The file failed its check in llama.cpp: {checked['problem']}."
    return f"Checked in llama.cpp: its logits agree with ours, at a KL of {checked['kl']:.1g}."


def stage_rows(work: Worklist) -> list[Row]:
    """Return each stage's jobs that are done, their time, and their peaks of memory."""
    jobs, usages, pending = defaultdict(list), work.usages(), set(work.pending)
    for job in work.plan.jobs.values():
        jobs[job.stage].append(job)
    rows: list[Row] = []
    for stage in (stage for stage in STAGES if stage in jobs):
        used = [usages[job] for job in jobs[stage] if job in usages]
        peaks = ([each.peak_memory for each in used], [each.peak_gpu_memory for each in used])
        rows.append(
            (
                stage,
                f"{sum(job not in pending for job in jobs[stage])} of {len(jobs[stage])}",
                display.duration(sum(each.seconds for each in used)) if used else "",
                *(display.size(max(peak)) if any(peak) else "" for peak in peaks),
            )
        )
    return rows


def remarks(work: Worklist) -> list[tuple[str, str]]:
    """Return where each fallback, warning or error arose, and its text."""
    found = [("plan", notice) for notice in notices(work.plan)]
    for job, row in zip(work.plan.jobs.values(), overview(work)["jobs"], strict=True):
        found += [(job.name, text) for text in (row.get("error"), *row.get("warnings", ())) if text]
        kept = (
            row.get("figures", {}).get("kept")
            if work.plan.config.recipe(job.layer or 0).gumbel.steps
            else None
        )
        found += [(job.name, NOT_KEPT[kept])] if kept in NOT_KEPT else []
    return found


def samples(work: Worklist) -> dict[str, Any]:
    job = work.plan.jobs["evaluate"]
    if job not in work.finished or SAMPLES not in work.finished[job].files:
        return {}
    return json.loads((work.results.require(job, verify=False)[0] / SAMPLES).read_text("utf-8"))
