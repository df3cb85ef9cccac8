"""`gsqflow compare`: a run that quantizes nothing, and scores the files in its `baseline`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from gsqflow import display
from gsqflow.config.loading import validated, with_changes
from gsqflow.config.schema import Config
from gsqflow.driver.launch import launch
from gsqflow.errors import GsqflowError
from gsqflow.files import replacing
from gsqflow.planning.graph.baseline import file_job_name
from gsqflow.report import baseline, facts
from gsqflow.store.layout import RECORD, Layout
from gsqflow.store.manifest import read_manifest
from gsqflow.store.output import look_at
from gsqflow.text.sources import text_name

# A run keeps its scored windows apart from its calibration text, of which this is the least.
NO_CALIBRATION = {"data": {"sequences": 1, "held_out": 1, "length": 16}}
KEYS = (
    *("eval", "data", "seed", "output", "revision", "trust_remote_code", "adapter", "gguf"),
    *("device", "threads", "cpu_precision", "cuda", "hardware"),
)
EVAL_KEYS = ("source", "windows", "length", "texts", "text_field", "subset", "split", "revision")


def compare(model: str, files: Sequence[Path], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Score the files that haven't been scored on these texts yet, and return all scores."""
    values = _values(model, files, changes)
    config = validated(values, "The config of the comparison")
    layout = Layout(config.output_folder)
    manifest = read_manifest(layout)
    if manifest and not baseline.is_comparison(manifest.stated):
        raise GsqflowError(
            f"output: {layout.root} holds a run of its own. Choose another folder, or add the "
            "files to that run's `baseline`."
        )
    targets = [str(layout.root / file_job_name(name) / RECORD) for name in config.baseline_files]
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        (path := Path(folder, "compare.yaml")).write_text(yaml.safe_dump(values), "utf-8")
        launch(path, [], targets)
    return _gathered(config)


def _values(model: str, files: Sequence[Path], changes: Mapping[str, Any]) -> dict[str, Any]:
    idle = [key for key in changes if key not in KEYS]
    if isinstance(judging := changes.get("eval"), Mapping):
        idle += [f"eval.{key}" for key in judging if key not in EVAL_KEYS]
    if idle:
        known = ", ".join([*KEYS[1:], *(f"eval.{key}" for key in EVAL_KEYS)])
        raise GsqflowError(f"compare has no use for `{idle[0]}`. It takes {known}.")
    for file in files:
        if file.is_dir():
            raise GsqflowError(f"{file} is a folder, and compare takes only GGUF files.")
        if not file.is_file():
            raise GsqflowError(f"There is no file {file.absolute()}.")
    usual = {"output": f"results/{Path(model).resolve().name}-compare"}
    values = with_changes(usual | ({} if "data" in changes else NO_CALIBRATION), changes)
    named = {"model": model, "baseline": list(map(str, files))}
    return values | baseline.NOTHING_QUANTIZED | named


def _gathered(config: Config) -> dict[str, Any]:
    work = look_at(config.output_folder)
    files = baseline.named_files(work)
    chart = None
    if scored := baseline.with_scores(files):
        chart = config.output_folder / baseline.CHART
        with replacing(chart) as partial:
            partial.write_bytes(baseline.chart([], scored, "png"))
    return {
        "model": config.model,
        "text": text_name(config.eval),
        "windows": facts.metrics_of(work, "tokens/evaluation")["windows"],
        "length": config.eval.length,
        "files": files,
        "chart": chart and str(chart),
    }


def show(comparison: dict[str, Any]) -> None:
    console, files = display.console(), baseline.with_scores(comparison["files"])
    tables = {comparison["text"]: files} if files else {}
    for name in files[0].get("texts", ()) if files else ():
        tables[f"eval.texts.{name}"] = [file | file["texts"][name] for file in files]
    for text, scored in tables.items():
        original = facts.describe(scored[0], "base_perplexity")
        console.print(
            f"\nOn {scored[0]['tokens']:,} tokens of {text}, where the original's perplexity is "
            f"{original}:"
        )
        console.print(display.table(*baseline.COLUMNS, rows=baseline.rows([], scored)))
    for file in comparison["files"]:
        if "problem" in file:
            display.warn(f"{file['name']} has no scores. {file['problem']}")
        elif unscored := file["unscored"]:
            display.warn(
                f"The scores of {file['name']} flatter it, since they take {len(unscored)} of its "
                f"tensors, such as {unscored[0]}, as the original has them."
            )
    if comparison["chart"]:
        console.print(f"Each ± is a standard error. The chart is in {comparison['chart']}")
