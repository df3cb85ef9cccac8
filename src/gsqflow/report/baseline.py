"""Our GGUF files beside those of llama-quantize, for the report and a release's card."""

import io
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from gsqflow import display
from gsqflow.export.declarations import GGUF
from gsqflow.report import facts
from gsqflow.report.charts import AFTER, STYLE
from gsqflow.store.worklist import Worklist

TITLE = "KL against size"
STOCK = "#6b7580"
COLUMNS = ("", "Size", "Perplexity", "KL", "Top-1 agreement")
METHOD = (
    "llama-quantize had an importance matrix from the same calibration text, and its files were "
    "scored in the same way."
)


File = dict[str, Any]  # its `name`, its `bytes` and its scores


def stock_scores(works: Iterable[Worklist]) -> list[File]:
    """Return the stock files' scores, once for a file that several variants have come to."""
    files = {(f["bytes"], f["kl"]): f for work in works for f in facts.stock_files(work)}
    return [files[key] for key in sorted(files)]


def our_scores(work: Worklist, name: str) -> File:
    size = facts.export_sizes(work, GGUF)["model_bytes"]
    return facts.export_scores(work, GGUF) | {"name": name, "bytes": size}


def stock_name(file: File) -> str:
    """Name a stock file, and say if its scores lack some of its error, and so flatter it."""
    left_out = len(file.get("unscored", ()))
    return f"llama-quantize {file['name']}" + f" ({left_out} tensors unscored)" * bool(left_out)


def rows(ours: list[File], stock: list[File]) -> list[facts.Row]:
    named = [file | {"name": stock_name(file)} for file in stock]
    return [
        (
            file["name"],
            display.size(file["bytes"]),
            f"{file['perplexity']:.2f}",
            facts.describe_kl(file),
            f"{file['top1_agreement']:.1%}",
        )
        for file in sorted([*ours, *named], key=lambda file: file["bytes"])
    ]


def chart(ours: list[File], stock: list[File], kind: str) -> bytes:
    """Draw as `svg` or `png`. The stock line joins the files that no smaller one beats."""
    point = itemgetter("bytes", "kl")
    sizes, divergences = zip(*map(point, ours + stock), strict=True)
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
        unit, name = (1e9, "GB") if max(file["bytes"] for file in stock) >= 1e9 else (1e6, "MB")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size / unit:g} {name}"))
        axes.legend()
        metadata = {"Date": None} if kind == "svg" else {"Software": None}
        figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
    return image.getvalue()
