"""Our GGUF files beside those of llama-quantize, for the report and a release's card."""

import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
    "scored in the same way. Beside its plain mixes, some were tried with a smaller head."
)


class Point(NamedTuple):
    size: int
    kl: float
    name: str = ""


def stock_scores(works: Iterable[Worklist]) -> list[dict[str, Any]]:
    """Return the stock files' scores, once for a file that several variants have come to."""
    files = {(f["bytes"], f["kl"]): f for work in works for f in facts.stock_files(work)}
    return [files[key] for key in sorted(files)]


def our_scores(work: Worklist, name: str) -> dict[str, Any]:
    size = facts.export_sizes(work, GGUF)["model_bytes"]
    return facts.export_scores(work, GGUF) | {"name": name, "bytes": size}


def rows(ours: list[dict[str, Any]], stock: list[dict[str, Any]]) -> list[facts.Row]:
    named = [file | {"name": f"llama-quantize {file['name']}"} for file in stock]
    return [
        (
            file["name"],
            display.size(file["bytes"]),
            f"{file['perplexity']:.2f}",
            f"{file['kl']:.4f}",
            f"{file['top1_agreement']:.1%}",
        )
        for file in sorted([*ours, *named], key=lambda file: file["bytes"])
    ]


def chart(ours: list[dict[str, Any]], stock: list[dict[str, Any]], kind: str) -> bytes:
    points = sorted(Point(file["bytes"], file["kl"]) for file in ours)
    return kl_chart(
        points, [Point(file["bytes"], file["kl"], file["name"]) for file in stock], kind
    )


def kl_chart(ours: Sequence[Point], stock: Sequence[Point], kind: str) -> bytes:
    """Draw as `svg` or `png`. The stock line joins the files that no smaller one beats."""
    best = [
        point
        for point in sorted(stock)
        if not any(other.size <= point.size and other.kl < point.kl for other in stock)
    ]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        axes = figure.subplots()
        for points, style, colour, label in (
            (ours, "o-", AFTER, "gsqflow"),
            (best, "s-", STOCK, "llama-quantize"),
            ([point for point in stock if point not in best], "x", STOCK, "its other files"),
        ):
            if points:
                sizes, divergences, _ = zip(*points, strict=True)
                axes.plot(sizes, divergences, style, color=colour, label=label, markersize=5)
        # A name too close to the last would cover it, and the table has them all.
        room = (max(p.size for p in (*ours, *stock)) - min(p.size for p in (*ours, *stock))) / 8
        named = None
        for point in best:
            if not named or point.size - named.size > room or point.kl < 0.8 * named.kl:
                axes.annotate(point.name, point[:2], (5, 4), textcoords="offset points", fontsize=8)
                named = point
        axes.set(xlabel="File size", ylabel="KL to the original (lower is better)")
        axes.margins(0.15)
        divergences = tuple(point.kl for point in (*ours, *stock))
        if max(divergences) > 3 * min(divergences) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        else:  # from zero, or a small difference would look large
            axes.set_ylim(0, 1.3 * max(divergences) or 1)
        unit, name = (1e9, "GB") if max(point.size for point in stock) >= 1e9 else (1e6, "MB")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size / unit:g} {name}"))
        axes.legend()
        metadata = {"Date": None} if kind == "svg" else {"Software": None}
        figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
    return image.getvalue()
