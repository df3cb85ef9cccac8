"""What the report and the model card say."""

import json
from collections import defaultdict
from statistics import median
from typing import Any

from gsqflow import display
from gsqflow.config.evaluation import CALIBRATION
from gsqflow.evaluation.tasks import ORIGINAL, SUBJECTS
from gsqflow.export.declarations import EXPORTS, GGUF, Export, exports_of
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.result_files import SAMPLES
from gsqflow.planning.notices import notices
from gsqflow.planning.resolve.spec import Spec
from gsqflow.report import weights
from gsqflow.report.recipe import public_text_name
from gsqflow.store.metrics import describe_score, task_rows
from gsqflow.store.overview import overview
from gsqflow.store.worklist import Worklist

Row = tuple[str, ...]
SIZE, BITS, PERPLEXITY = "Size", "Bits per quantized weight", "Perplexity"
KL, AGREEMENT = "KL divergence", "Top-1 agreement"
MAIN = (SIZE, BITS, PERPLEXITY, KL, AGREEMENT)  # the figures by which exports are compared
SCORE_FORMATS = {
    "kl": ".4f",
    "perplexity": ".2f",
    "base_perplexity": ".2f",
    "top1_agreement": ".1%",
}
TEXT_COLUMNS = ("text", "tokens", "mean KL", "99th percentile", "99.9th", "top-1 agreement")
FAULTS = {"looping": "Answers that loop", "unstopped": "Answers that don't stop"}
NOT_KEPT = {
    "gptq": "Training didn't lower the held-out loss, and wasn't kept.",
    "file": "The file's own weights had the lowest held-out loss, and were kept.",
}


def metrics_of(work: Worklist, name: str) -> dict[str, Any]:
    """Return a job's metrics, or none unless the plan has it and it is finished."""
    job = work.plan.jobs.get(name)
    return work.finished[job].metrics if job in work.finished else {}


def by_layer(work: Worklist, stage: str) -> dict[Any, dict[str, Any]]:
    return {job.layer: done.metrics for job, done in work.finished.items() if job.stage == stage}


def scored_export(work: Worklist) -> Export:
    """Return the export that gives the run's scores."""
    return exports_of(work.plan.config.export)[0]


def reference_name(work: Worklist) -> str:
    """Return what the model is called that was quantized, and that all scores compare with."""
    if work.plan.config.train:
        return "trained model"
    return "merged model" if work.plan.config.adapter == "merge" else ORIGINAL


def describe(scores: dict[str, Any], name: str) -> str:
    """Give a score with its standard error, which a single window or an old result lacks."""
    numbers = (scores[name], scores.get(f"{name}_stderr"))
    return " ± ".join(format(each, SCORE_FORMATS[name]) for each in numbers if each is not None)


def export_sizes(work: Worklist, export: Export) -> dict[str, Any]:
    """Return an export's metrics. A refined file counts whole, beyond what the run made of it."""
    metrics = metrics_of(work, "export")
    sizes = metrics | metrics.get(export.name, {})
    if work.plan.config.init_gguf and (
        held := weights.quantized_matrices(weights.exported_header(work))
    ):
        types, bits = dict.fromkeys(map(weights.type_name, held)), weights.bits_per_weight(held)
        return sizes | {"types": types, "bits_per_weight": bits, "least_bits_per_weight": None}
    return sizes


def export_scores(work: Worklist, export: Export) -> dict[str, Any]:
    metrics = metrics_of(work, "evaluate")
    return metrics | metrics.get("exports", {}).get(export.name, {})


def _size_rows(work: Worklist, export: Export | None) -> list[Row]:
    if not (metrics := metrics_of(work, "export")):
        return []
    shown = export or scored_export(work)
    rows: list[Row] = []
    if not export or export.is_quantized:
        sizes = export_sizes(work, shown)
        rows.append((SIZE, *(display.size(sizes[k]) for k in ("base_model_bytes", "model_bytes"))))
        rows.append((BITS, "", f"{sizes['bits_per_weight']:.3f}"))
        least = sizes.get("least_bits_per_weight")
        if least and round(least, 3) < round(sizes["bits_per_weight"], 3):
            rows.append(("Bits at the grid's own width", "", f"{least:.3f}"))
    if GGUF.name in metrics and export in (None, GGUF):
        gguf = export_sizes(work, GGUF)
        if gguf["types"]:
            rows.append(("GGUF types", "", ", ".join(map(str.upper, gguf["types"]))))
        if shown is not GGUF:
            rows.append(("Size as GGUF", "", display.size(gguf["model_bytes"])))
    if work.plan.config.init_gguf:
        packs = by_layer(work, "pack").values()
        refined = 0 if is_a_copy(work) else sum(pack.get("kept") != "file" for pack in packs)
        return [*rows, ("Layers refined", "", f"{refined} of {metrics['layers']}")]
    quantized = f"{metrics['quantized_layers']} of {metrics['layers']}"
    return [*rows, ("Layers quantized", "", quantized)]


def is_a_copy(work: Worklist) -> bool:
    """Whether refining was no better, so that the export is the file that it began with."""
    return metrics_of(work, "compare").get("kept") == "file"


def quality_rows(work: Worklist, export: Export | None = None) -> list[Row]:
    """Return a label, the original's figure and the export's, for each figure that is known.

    Without an `export` they are the run's, with the main figures of its other exports.
    """
    rows, shown = _size_rows(work, export), export or scored_export(work)
    is_scored = shown is scored_export(work)  # only that one answers questions and runs tasks
    if scores := export_scores(work, shown):
        rows.append(
            (PERPLEXITY, describe(scores, "base_perplexity"), describe(scores, "perplexity"))
        )
        rows.append((KL, "", describe(scores, "kl")))
        for name, other in scores.get("exports", {}).items():
            if not export and name != shown.name:
                rows.append((f"KL of {EXPORTS[name].path}", "", describe(other, "kl")))
        if "start_kl" in scores:
            rows.append(("Perplexity before refining", "", f"{scores['start_perplexity']:.2f}"))
            rows.append(("KL before refining", "", f"{scores['start_kl']:.4f}"))
        if is_a_copy(work):
            rows.append(("Refining was no better, so this is", "", "a copy of the file"))
        rows += _harmful_training_rows(work)
        rows.append((AGREEMENT, "", describe(scores, "top1_agreement")))
        if is_scored and (replies := scores.get("replies")):
            for fault, label in FAULTS.items():
                counts = (f"{replies[who][fault]} of {replies['count']}" for who in SUBJECTS)
                rows.append((label, *counts))
    for row in task_rows(work.finished) if is_scored else ():
        count = f", {row['questions']} questions" if row["questions"] else ""
        label = f"{row['task']}: {row['metric']}{count}"
        rows.append((label, *(describe_score(row, subject) for subject in SUBJECTS)))
    return rows


def _harmful_training_rows(work: Worklist) -> list[Row]:
    """A run now stops at such a fine-tune, but an earlier release has quantized it."""
    metrics = metrics_of(work, "train/stage-0")
    before, after = metrics.get("initial_loss"), metrics.get("trained_loss")
    if "is_trained" in metrics or not (before and after and after > before):
        return []
    return [("Training raised the held-out loss", f"{before:.4g}", f"{after:.4g}")]


def text_rows(work: Worklist) -> list[Row]:
    """Return the scores on each text. Results of earlier releases have only a mean."""
    if "kl_p99" not in (metrics := metrics_of(work, "evaluate")):
        return []
    rows: list[Row] = []
    for name, scores in [(metrics["text"], metrics), *metrics.get("texts", {}).items()]:
        is_part = scores["tokens"] < scores["windows"] * scores["length"]
        label = "held-out calibration" if name == CALIBRATION else name
        is_seen = bool(scores.get("seen_in_training"))
        rows.append(
            (
                label + " (answers)" * is_part + " (seen in training)" * is_seen,
                f"{scores['tokens']:,}",
                describe(scores, "kl"),
                *(f"{scores[key]:.3f}" for key in ("kl_p99", "kl_p999")),
                describe(scores, "top1_agreement"),
            )
        )
    return rows


def stock_files(work: Worklist) -> list[dict[str, Any]]:
    """Return the sizes and scores of the baseline's files, once there are ours to go with them."""
    return metrics_of(work, "baseline").get("files", []) if metrics_of(work, "evaluate") else []


def bytes_by_type(work: Worklist) -> dict[str, dict[str, int]]:
    """Return the bytes that each type takes in each quantized export, by the export's path."""
    if not (record := work.finished.get(work.plan.jobs["export"])):
        return {}
    sizes = {}
    for export in exports_of(work.plan.config.export):
        if export is GGUF:
            header, size = weights.exported_header(work), record.files[export.path].size
            sizes[export.path] = weights.gguf_bytes_by_type(header, size)
        elif export.is_quantized:
            folder = weights.export_folder(work) / export.path
            sizes[f"{export.path}/"] = weights.folder_bytes_by_type(folder)
    return sizes


def gain_rows(work: Worklist) -> list[Row]:
    """Return what each step took off a layer's held-out error, as the median over the layers."""
    packs = by_layer(work, "pack").values()
    layers = [pack for pack in packs if pack.get("rounded_loss") and pack["gptq_loss"]]
    if not layers:
        return []

    def ratio(name: str, to: str) -> float:
        # A layer that wasn't trained stays at its initialization.
        return float(median((layer[name] or layer["gptq_loss"]) / layer[to] for layer in layers))

    remaining = {
        "The initialization lowers the error of plain rounding by": ratio(
            "gptq_loss", "rounded_loss"
        ),
        "Training lowers the initialization's error by": ratio("trained_loss", "gptq_loss"),
    }
    if all(layer.get("file_loss") for layer in layers):
        remaining["What was kept lowers the error of the file's own weights by"] = median(
            layer[f"{layer['kept']}_loss"] / layer["file_loss"] for layer in layers
        )
    inherited = median((layer["inherited_loss"] or 0) / layer["gptq_loss"] for layer in layers)
    kept = [layer["kept"] for layer in layers]
    return [
        *((label, f"{1 - left:.1%}") for label, left in remaining.items()),
        ("The part of the initialization's error that is inherited", f"{min(1, inherited):.1%}"),
        ("Layers whose training was kept", f"{kept.count('trained')} of {len(kept)}"),
    ]


def measured_on(work: Worklist, public: bool = False) -> str:
    """Say what text the scores are of. A `public` statement names no local file."""
    if not (metrics := metrics_of(work, "evaluate")):
        return ""
    count, length = metrics["windows"], metrics["length"]
    windows = f"{count} window{'' if count == 1 else 's'} of {length} tokens"
    text = metrics["text"]
    if public:
        text = public_text_name(work.plan.config.eval, work.plan.spec)
    if (reference := reference_name(work)) != ORIGINAL:  # which also wrote any generated text
        text = text.replace("original model", reference)
    is_part = metrics.get("tokens", count * length) < count * length
    answers = " Questions aren't scored, only their answers." * is_part
    tasks = " The model was trained on a task's questions." * _trains_on_a_task(work.plan.spec)
    error = " One window gives no estimate of the error." * (count == 1)
    return f"Measured on {text}: {windows}{_novelty(work, metrics)}.{answers}{error}{tasks}"


def _trains_on_a_task(spec: Spec) -> bool:
    text = spec.config.texts.get("train.data")
    taught = (name for part in text.parts for name in spec.text_files[part.source]) if text else ()
    asked = {spec.digest_of_file(name) for names in spec.tasks.values() for name in names}
    return not asked.isdisjoint(map(spec.digest_of_file, taught))


def _novelty(work: Worklist, metrics: dict[str, Any]) -> str:
    """`tokenize` keeps scored text from calibration and distillation, but not from training."""
    if not work.plan.config.train:
        return ", unseen in calibration"
    if (seen := metrics.get("seen_in_training")) is None:  # as in an earlier release's results
        return ", which may hold text that the model was trained on"
    if not seen:
        return ", unseen in training and calibration"
    return (
        f", with text that the model was trained on in {seen} of them. So these aren't the scores "
        "of unseen text, which would have a higher perplexity"
    )


def in_engines(work: Worklist) -> str:
    """Say whether each export was run in its engine, and how that went."""
    metrics, exports = metrics_of(work, "evaluate"), exports_of(work.plan.config.export)
    return " ".join(_in_engine(metrics, each) for each in exports if metrics and each.engine)


def _in_engine(metrics: dict[str, Any], export: Export) -> str:
    what = "The folder" if export.is_folder else "The file"
    if not (checked := metrics.get(export.check)):
        return (
            f"{what} wasn't checked in {export.engine}. With {export.checker}, "
            "`gsqflow rerun CONFIG --stage evaluate` does that."
        )
    if checked["problem"]:
        return f"{what} failed its check in {export.engine}: {checked['problem']}."
    engine = engine_name(export, checked)
    return f"Checked in {engine}: its logits agree with ours, at a KL of {checked['kl']:.1g}."


def engine_name(export: Export, checked: dict[str, Any]) -> str:
    """Name the engine of a check, with its build if that is known."""
    return f"{export.engine} {checked.get('build') or ''}".strip()


def stage_rows(work: Worklist) -> list[Row]:
    """Return each stage's jobs that are done, their time, and their peaks of memory."""
    jobs, usages, pending = defaultdict(list), work.usages(), set(work.pending)
    for job in work.plan.jobs.values():
        jobs[job.stage].append(job)
    rows: list[Row] = []
    for stage in (stage for stage in STAGES if stage in jobs):
        used = [usages[job] for job in jobs[stage] if job in usages]
        peaks = ([usage.peak_memory for usage in used], [usage.peak_gpu_memory for usage in used])
        rows.append(
            (
                stage,
                f"{sum(job not in pending for job in jobs[stage])} of {len(jobs[stage])}",
                display.duration(sum(usage.seconds for usage in used)) if used else "",
                *(display.size(max(peak)) if any(peak) else "" for peak in peaks),
            )
        )
    return rows


def remarks(work: Worklist) -> list[tuple[str, str]]:
    """Return where each fallback, warning or error arose, and its text."""
    notes = [("plan", notice) for notice in notices(work.plan)]
    for row in overview(work)["jobs"]:
        job, metrics = work.plan.jobs[row["name"]], row.get("figures", {})
        notes += [(job.name, text) for text in (row.get("error"), *row.get("warnings", ())) if text]
        was_trained = job.declaration.trains and metrics.get("trained_loss") is not None
        if was_trained and metrics["kept"] in NOT_KEPT:
            notes.append((job.name, NOT_KEPT[metrics["kept"]]))
    return notes


def samples(work: Worklist) -> dict[str, Any]:
    job = work.plan.jobs["evaluate"]
    if job not in work.finished or SAMPLES not in work.finished[job].files:
        return {}
    return json.loads((work.results.require(job, verify=False)[0] / SAMPLES).read_text("utf-8"))
