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
    named = [each | {"name": f"llama-quantize {each['name']}"} for each in stock]
    return [
        (
            each["name"],
            display.size(each["bytes"]),
            f"{each['perplexity']:.2f}",
            f"{each['kl']:.4f}",
            f"{each['top1_agreement']:.1%}",
        )
        for each in sorted([*ours, *named], key=lambda each: each["bytes"])
    ]


def chart(ours: list[dict[str, Any]], stock: list[dict[str, Any]], kind: str) -> bytes:
    own = sorted(Point(each["bytes"], each["kl"]) for each in ours)
    return kl_chart(own, [Point(each["bytes"], each["kl"], each["name"]) for each in stock], kind)


def kl_chart(ours: Sequence[Point], stock: Sequence[Point], kind: str) -> bytes:
    """Draw as `svg` or `png`. The stock line joins the files that no smaller one beats."""
    best = [
        each
        for each in sorted(stock)
        if not any(other.size <= each.size and other.kl < each.kl for other in stock)
    ]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        axes = figure.subplots()
        for points, style, colour, label in (
            (ours, "o-", AFTER, "gsqflow"),
            (best, "s-", STOCK, "llama-quantize"),
            ([each for each in stock if each not in best], "x", STOCK, "its other files"),
        ):
            if points:
                sizes, divergences, _ = zip(*points, strict=True)
                axes.plot(sizes, divergences, style, color=colour, label=label, markersize=5)
        # A name too close to the last would cover it, and the table has them all.
        room = (max(p.size for p in (*ours, *stock)) - min(p.size for p in (*ours, *stock))) / 8
        named = None
        for each in best:
            if not named or each.size - named.size > room or each.kl < 0.8 * named.kl:
                axes.annotate(each.name, each[:2], (5, 4), textcoords="offset points", fontsize=8)
                named = each
        axes.set(xlabel="File size", ylabel="KL to the original (lower is better)")
        axes.margins(0.15)
        divergences = tuple(each.kl for each in (*ours, *stock))
        if max(divergences) > 3 * min(divergences) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        else:  # from zero, or a small difference would look large
            axes.set_ylim(0, 1.3 * max(divergences) or 1)
        unit, name = (1e9, "GB") if max(each.size for each in stock) >= 1e9 else (1e6, "MB")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size / unit:g} {name}"))
        axes.legend()
        metadata = {"Date": None} if kind == "svg" else {"Software": None}
        figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
    return image.getvalue()
