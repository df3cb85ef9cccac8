"""The report's charts, as SVG."""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gsqflow.planning.graph.job import Job
from gsqflow.report import weights
from gsqflow.store.metrics import loss_curves, loss_span
from gsqflow.store.worklist import Worklist

BEFORE, AFTER = "#9aa3ad", "#1b6ac9"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gsqflow",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Chart:
    title: str
    address: str  # a data URL

    @classmethod
    def of(cls, title: str, svg: bytes) -> Self:
        return cls(title, f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}")


def charts(work: Worklist) -> Iterator[Chart]:
    """Yield the charts for which there are results."""
    packs, scores = (_by_layer(work, stage) for stage in ("pack", "score"))
    # A last layer's loss may be the KL, which has no place beside the others' squared errors.
    errors = {n: loss_span(p) for n, p in packs.items() if "kept" in p and p.get("loss") != "kl"}
    routed = {
        n: (p["expert_gptq_loss"], p["expert_loss"]) for n, p in packs.items() if "shards" in p
    }
    for title, spans in (
        ("Held-out error by layer", errors),
        ("The same of routed experts", routed),
    ):
        if spans:
            yield _chart(title, "layer", _draw_errors, spans)
    if explained := {n: pack for n, pack in packs.items() if pack.get("rounded_loss")}:
        title = "Held-out error, relative to that of plain rounding"
        yield _chart(title, "layer", _draw_fractions, explained)
    if bits := _bits_by_layer(work, packs):
        yield _chart("Bits per weight by layer", "layer", _draw_bits, bits)
    if scores:
        yield _chart("Perplexity as layers are quantized", "last layer", _draw_scores, scores)
    if (job := work.plan.jobs.get("distill")) and job in work.finished:
        yield _chart("Distillation loss", "step", _draw_losses, _curves(work, job))
    for job in (job for job in work.finished if job.stage == "train"):
        yield _chart(f"Training loss, stage {job.phase}", "step", _draw_losses, _curves(work, job))


def _by_layer(work: Worklist, stage: str) -> dict[Any, dict[str, Any]]:
    return {
        job.layer: record.metrics for job, record in work.finished.items() if job.stage == stage
    }


def _bits_by_layer(work: Worklist, packs: dict[int, dict[str, Any]]) -> dict[int, float]:
    """Return each layer's bits per weight, counting what the run left alone of a refined file."""
    if work.plan.config.init_gguf and work.plan.jobs["export"] in work.finished:
        layers = weights.matrices_by_layer(weights.exported_header(work))
        return {layer: weights.bits_per_weight(tensors) for layer, tensors in layers.items()}
    return {layer: 8 * pack["packed_bytes"] / pack["weights"] for layer, pack in packs.items()}


def _curves(work: Worklist, job: Job) -> dict[str, Any]:
    return loss_curves(work.results.require(job, verify=False)[0])


def _chart(title: str, across: str, draw: Callable[..., None], *data: Any) -> Chart:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5, 2.6))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.17, top=0.95)
        axes = figure.subplots()
        draw(axes, *data)
        axes.set_xlabel(across)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return Chart.of(title, image.getvalue())


def _draw_errors(axes: Axes, spans: dict[int, tuple[float, float]]) -> None:
    before, after = zip(*spans.values(), strict=True)
    axes.plot(list(spans), before, ".-", color=BEFORE, label="before training")
    axes.plot(list(spans), after, ".-", color=AFTER, label="after")
    axes.set_ylim(bottom=0)
    axes.legend()


def _draw_fractions(axes: Axes, packs: dict[int, dict[str, Any]]) -> None:
    lines = {
        "the initialization": ("gptq_loss", ".-", BEFORE),
        "after training": ("trained_loss", ".-", AFTER),
        "with this layer unquantized": ("inherited_loss", ":", "black"),
    }
    for label, (key, style, colour) in lines.items():
        fractions = [(pack[key] or np.nan) / pack["rounded_loss"] for pack in packs.values()]
        axes.plot(list(packs), fractions, style, color=colour, label=label)
    axes.set_ylim(bottom=0)
    axes.legend()


def _draw_bits(axes: Axes, bits: dict[int, float]) -> None:
    axes.bar(list(bits), list(bits.values()), color=AFTER)


def _draw_scores(axes: Axes, scores: dict[int, dict[str, Any]]) -> None:
    axes.axhline(next(iter(scores.values()))["base_perplexity"], color=BEFORE, label="original")
    axes.plot(list(scores), [score["perplexity"] for score in scores.values()], ".-", color=AFTER)
    axes.legend()


def _draw_losses(axes: Axes, curves: dict[str, Any]) -> None:
    training = curves["training_loss"]
    axes.plot(range(1, len(training) + 1), training, color=BEFORE, linewidth=0.8, label="training")
    axes.plot(*curves["held_out_loss"].T[:2], ".-", color=AFTER, label="held out")
    axes.legend()
