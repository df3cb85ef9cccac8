"""GGUF files side by side, for the report, a release's card and `gsqflow compare`."""

import io
from collections.abc import Iterable
from itertools import cycle
from operator import itemgetter
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from gsqflow import display
from gsqflow.export.declarations import GGUF
from gsqflow.planning.graph.baseline import BASELINE_FILE
from gsqflow.report import facts
from gsqflow.report.charts import AFTER, STYLE
from gsqflow.store.worklist import Worklist

TITLE = "KL against size"
CHART = "kl-against-size.png"
STOCK = "#6b7580"
NAMED_STYLES = [(f"C{1 + n % 9}", marker) for n, marker in enumerate(3 * "D^vP*")]
COLUMNS = ("", "Size", "Perplexity", "KL", "Top-1 agreement")
METHOD = "All files were scored on the same windows, and in the same way."
STOCK_METHOD = "llama-quantize had an importance matrix from the same calibration text."
# `gsqflow compare` is a run with these keys, which stops before its export.
NOTHING_QUANTIZED = {"export": ["gguf"], "exclude": ["layers"], "head": "bf16"}

# Its `name`, its `bytes` and its scores. One that the user has named also has its mix as `label`.
File = dict[str, Any]


def is_comparison(stated: dict[str, Any]) -> bool:
    return all(stated.get(key) == value for key, value in NOTHING_QUANTIZED.items())


def named_files(work: Worklist) -> list[File]:
    """Return the files that the user has named. One without scores has a `problem`."""
    jobs = (job for job in work.plan.jobs.values() if job.declaration is BASELINE_FILE)
    return [work.finished[job].metrics for job in jobs if job in work.finished]


def with_scores(files: list[File]) -> list[File]:
    return [file for file in files if "problem" not in file]


def other_files(work: Worklist) -> list[File]:
    return facts.stock_files(work) + with_scores(named_files(work))


def stock_scores(works: Iterable[Worklist]) -> list[File]:
    """Return them for a card: without local names, and once where several variants have one."""
    files = {(f["bytes"], f["kl"]): f for work in works for f in other_files(work)}
    return [
        file | {"name": f"Another {file['label']} file"} if _is_named(file) else file
        for _, file in sorted(files.items())
    ]


def our_scores(work: Worklist, name: str) -> File:
    size = facts.export_sizes(work, GGUF)["model_bytes"]
    return facts.export_scores(work, GGUF) | {"name": name, "bytes": size}


def _is_named(file: File) -> bool:
    return "label" in file


def heading(others: list[File]) -> str:
    return "Against other files" if any(map(_is_named, others)) else "Against llama-quantize"


def method(others: list[File]) -> str:
    return METHOD if all(map(_is_named, others)) else f"{METHOD} {STOCK_METHOD}"


def stock_name(file: File) -> str:
    """Name another's file, and say if its scores lack some of its error, and so flatter it."""
    name = file["name"] if _is_named(file) else f"llama-quantize {file['name']}"
    left_out = len(file.get("unscored", ()))
    return name + f" ({left_out} tensors unscored)" * bool(left_out)


def rows(ours: list[File], others: list[File]) -> list[facts.Row]:
    named = [file | {"name": stock_name(file)} for file in others]
    return [
        (
            file["name"],
            display.size(file["bytes"]),
            *(facts.describe(file, name) for name in ("perplexity", "kl", "top1_agreement")),
        )
        for file in sorted([*ours, *named], key=lambda file: file["bytes"])
    ]


def chart(ours: list[File], others: list[File], kind: str) -> bytes:
    """Draw as `svg` or `png`. The stock line joins the files that no smaller one beats."""
    point = itemgetter("bytes", "kl")
    sizes, divergences = zip(*map(point, ours + others), strict=True)
    stock = [file for file in others if not _is_named(file)]
    best = [
        file
        for file in sorted(stock, key=point)
        if not any(other["bytes"] <= file["bytes"] and other["kl"] < file["kl"] for other in stock)
    ]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        axes = figure.subplots()
        for files, style, colour, label in (
            (sorted(ours, key=point), "o-", AFTER, "gsqflow"),
            (best, "s-", STOCK, "llama-quantize"),
            ([file for file in stock if file not in best], "x", STOCK, "its other files"),
        ):
            if files:
                across, up = zip(*map(point, files), strict=True)
                axes.plot(across, up, style, color=colour, label=label, markersize=5)
        # The user's files are told apart in the legend, since their sizes are often alike.
        theirs = sorted(filter(_is_named, others), key=point)
        for file, (colour, marker) in zip(theirs, cycle(NAMED_STYLES)):
            label = file["name"].replace("$", r"\$").lstrip("_")  # or matplotlib would read it
            (size, kl), error = point(file), file.get("kl_stderr")
            axes.errorbar(size, kl, error, fmt=marker, color=colour, capsize=2, label=label)
        # A name too close to the last would cover it, and the table has them all.
        room, named = (max(sizes) - min(sizes)) / 8, None
        for file in best:
            if not named or file["bytes"] - named["bytes"] > room or file["kl"] < 0.8 * named["kl"]:
                axes.annotate(file["name"], point(file), (5, 4), textcoords="offset points", size=8)
                named = file
        axes.set(xlabel="File size", ylabel="KL divergence (lower is better)")
        axes.margins(0.15)
        if max(divergences) > 3 * min(divergences) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        else:  # from zero, or a small difference would look large
            axes.set_ylim(0, 1.3 * max(divergences) or 1)
        unit, name = (1e9, "GB") if max(sizes) >= 1e9 else (1e6, "MB")
        axes.locator_params(axis="x", nbins=6)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size / unit:g} {name}"))
        if theirs:  # whose names may be long
            figure.legend(loc="outside lower center", ncols=2)
        else:
            axes.legend()
        metadata = {"Date": None} if kind == "svg" else {"Software": None}
        figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
    return image.getvalue()
