"""What the report and the model card say."""

import json
from collections import defaultdict
from statistics import median
from typing import Any

import yaml

from gsqflow import display
from gsqflow.config.completion import choose_edition, completed
from gsqflow.config.editions import EDITIONS
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import TABLES, Config, size_name
from gsqflow.config.values import merged
from gsqflow.evaluation.tasks import SUBJECTS
from gsqflow.export.paths import EXPORT_PATHS, export_paths
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.loaders import notices
from gsqflow.pipeline.result_files import SAMPLES
from gsqflow.pipeline.stages import STAGES
from gsqflow.store.metrics import describe_score, task_rows
from gsqflow.store.overview import overview
from gsqflow.store.worklist import Worklist
from gsqflow.text.sources import text_name

Row = tuple[str, ...]


def size_rows(work: Worklist, export: str | None = None) -> list[Row]:
    """Return the sizes of one export format, or by default of the one that is scored."""
    if not (record := work.finished.get(work.plan.jobs["export"])):
        return []
    metrics, scored = record.metrics, next(iter(export_paths(work.plan.config.export)))
    rows: list[Row] = []
    if export != "dense":
        own = metrics | metrics["gguf"] if export == "gguf" else metrics
        rows.append(("Size", *(display.size(own[k]) for k in ("base_model_bytes", "model_bytes"))))
        rows.append(("Bits per quantized weight", "", f"{own['bits_per_weight']:.3f}"))
        if (least := own.get("least_bits_per_weight")) and least < own["bits_per_weight"]:
            rows.append(("The same at the grid's own width", "", f"{least:.3f}"))
    if (gguf := metrics.get("gguf")) and gguf["types"] and export in (None, "gguf"):
        rows.append(("GGUF types", "", ", ".join(map(str.upper, gguf["types"]))))
        if (export or scored) != "gguf":
            rows.append(("Size as GGUF", "", display.size(gguf["model_bytes"])))
    return [
        *rows,
        ("Layers quantized", "", f"{metrics['quantized_layers']} of {metrics['layers']}"),
    ]


def quality_rows(work: Worklist, export: str | None = None) -> list[Row]:
    """Return a label, and the original's and the export's figure, for each that is known."""
    rows = size_rows(work, export)
    if scored := work.finished.get(work.plan.jobs["evaluate"]):
        each = scored.metrics.get("exports", {})
        scores = scored.metrics | each.get(export, {})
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
        if (job := work.plan.jobs.get("compare")) and _kept(work, job) == "file":
            rows.append(("Refining was no better, so this is", "", "a copy of the file"))
        rows.append(("Top-1 agreement", "", f"{scores['top1_agreement']:.1%}"))
    for row in task_rows(work.finished):
        count = f", {row['questions']} questions" if row["questions"] else ""
        label = f"{row['task']}: {row['metric']}{count}"
        rows.append((label, *(describe_score(row, subject) for subject in SUBJECTS)))
    return rows


def _kept(work: Worklist, job: Job) -> str | None:
    return record.metrics["kept"] if (record := work.finished.get(job)) else None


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
        gains["Both together lower the error of the file's own weights by"] = share(
            "trained_loss", "file_loss"
        )
    inherited = median((each["inherited_loss"] or 0) / each["gptq_loss"] for each in layers)
    kept = [each["kept"] for each in layers]
    return [
        *((label, f"{1 - left:.1%}") for label, left in gains.items()),
        ("The share of the initialization's error that is inherited", f"{min(1, inherited):.1%}"),
        ("Layers whose training was kept", f"{kept.count('trained')} of {len(kept)}"),
    ]


def measured_on(work: Worklist) -> str:
    if not (scored := work.finished.get(work.plan.jobs["evaluate"])):
        return ""
    count, length = scored.metrics["windows"], scored.metrics["length"]
    windows = f"{count} window{'' if count == 1 else 's'} of {length} tokens"
    return f"Measured on {scored.metrics['text']}: {windows}, unseen in calibration."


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
        kept = row.get("figures", {}).get("kept") if job.settings.get("steps") else None
        if kept in ("gptq", "file"):
            found.append((job.name, "Training didn't lower the held-out loss, and wasn't kept."))
    return found


def samples(work: Worklist) -> dict[str, Any]:
    job = work.plan.jobs["evaluate"]
    if job not in work.finished or SAMPLES not in work.finished[job].files:
        return {}
    return json.loads((work.results.require(job, verify=False)[0] / SAMPLES).read_text("utf-8"))


def stated_config(config: Config) -> str:
    """Return as YAML what differs from the defaults."""
    return _as_yaml(config.model_dump(mode="json", exclude_defaults=True))


def recipe_of(config: Config) -> str:
    """The same for what shapes the weights, with names in place of this machine's paths."""
    shaping = {*Recipe.model_fields, "recipe_name", "streams", "seed", "target_bits", "distill"}
    shaping |= {"adapter"}
    shaping |= {"include", "exclude", "start_layer", "max_layers", "schedule", "probe", "experts"}
    shaping |= {"allocation"} if config.init_gguf else {"allocation", "formats"}
    values = config.model_dump(mode="json", include=shaping, exclude_defaults=True)
    values |= {} if config.init_gguf else config.tables
    values |= {"target_size": size_name(config.target_bytes)} if config.target_bytes else {}
    values |= {"export": config.export} if config.target_size else {}
    values = merged(values, _unlike_edition(config))
    if config.edition != max(EDITIONS):  # which a new output would take
        values["edition"] = config.edition
    values["quant"] = config.quant.keyed()
    if config.quant.format or config.quant.is_factored:
        del values["quant"]["group_size"]
    values["gumbel"] = values.get("gumbel", {}) | config.gumbel.model_dump(
        include={"steps", "batch"}
    )
    if config.chooses_types:
        del values["quant"]
    if config.init_gguf:
        values["init"] = {"gguf": config.init_gguf.rpartition("/")[2]}
        del values["quant"]
    values.get("distill", {}).pop("ray_address", None)
    for section, text in ((values, config.data), (values.get("distill"), config.distill_text)):
        if section is not None and text:
            section["data"] = {
                "source": text_name(text),
                "sequences": text.sequences,
                "length": text.length,
            }
    return _as_yaml(values)


def _unlike_edition(config: Config) -> dict[str, Any]:
    """Return the settings of the recipe that its edition wouldn't have filled in."""
    keys = {"model", "recipe_name", "quant", "target_bits", "target_size", "probe", "export"}
    deciding = config.model_dump(include={*keys, *TABLES, "formats"})
    usual = completed(Config.model_validate(deciding), choose_edition(config, None))
    names = {*Recipe.model_fields, "streams"}
    ours, theirs = (each.model_dump(mode="json", include=names) for each in (config, usual))
    return _differing(ours, theirs)


def _differing(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _differing(value, theirs[key]) if isinstance(theirs[key], dict) else value
        for key, value in ours.items()
        if value != theirs[key]
    }


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True)
