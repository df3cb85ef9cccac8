"""The report's charts, as SVG."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.report import facts, weights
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
MOST_POINTS, MOST_CURVES = 80, 128
MARGIN = 13  # above and below a curve, for its labels
TREND_FRACTION = 0.1  # of the steps on each side, which the running mean takes in


@dataclass(frozen=True)
class Curve:
    """A small panel for one job's loss, since the curves of many layers tangle in one chart."""

    WIDTH: ClassVar[int] = 160
    HEIGHT: ClassVar[int] = 90

    title: str
    steps: int
    losses: str  # the points of an SVG polyline
    trend: str  # likewise
    highest: float
    lowest: float
    outcome: str


def charts(work: Worklist) -> Iterator[tuple[str, bytes]]:
    """Yield the title and the image of each chart for which there are results."""
    packs, scores = (facts.by_layer(work, stage) for stage in ("pack", "score"))
    # A last layer's loss may be the KL, which has no place beside the others' squared errors.
    errors = {n: span for n, p in packs.items() if p.get("loss") != "kl" and (span := loss_span(p))}
    routed = {
        n: (p["expert_gptq_loss"], p["expert_loss"])
        for n, p in packs.items()
        if p.get("expert_loss")
    }
    if errors:
        yield "Held-out error by layer", _chart("layer", _draw_errors, errors)
    if routed:
        yield "The same of routed experts", _chart("layer", _draw_errors, routed)
    if explained := {n: pack for n, pack in packs.items() if pack.get("rounded_loss")}:
        title = "Held-out error, relative to that of plain rounding"
        yield title, _chart("layer", _draw_fractions, explained)
    if bits := _bits_by_layer(work, packs):
        yield "Bits per weight by layer", _chart("layer", _draw_bits, bits)
    if scores:
        yield "Perplexity as layers are quantized", _chart("last layer", _draw_scores, scores)
    if (job := work.plan.jobs.get("distill")) and job in work.finished:
        yield "Distillation loss", _chart("step", _draw_losses, _losses(work, job))
    for job in (job for job in work.finished if job.stage == "train"):
        yield f"Training loss, stage {job.phase}", _chart("step", _draw_losses, _losses(work, job))


def _bits_by_layer(work: Worklist, packs: dict[int, dict[str, Any]]) -> dict[int, float]:
    """Return each layer's bits per weight, counting what the run left alone of a refined file."""
    if work.plan.config.init_gguf and work.plan.jobs["export"] in work.finished:
        layers = weights.matrices_by_layer(weights.exported_header(work))
        return {layer: weights.bits_per_weight(tensors) for layer, tensors in layers.items()}
    # A layer whose experts stay in MXFP4 may have packed nothing.
    filled = {layer: pack for layer, pack in packs.items() if pack["weights"]}
    return {layer: 8 * pack["packed_bytes"] / pack["weights"] for layer, pack in filled.items()}


def _losses(work: Worklist, job: Job) -> dict[str, Any]:
    return loss_curves(work.results.require(job, verify=False)[0])


def _chart(across: str, draw: Callable[[Axes, Any], None], data: Any) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5, 2.6))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.17, top=0.95)
        axes = figure.subplots()
        draw(axes, data)
        axes.set_xlabel(across)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()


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
    axes.axhline(next(iter(scores.values()))["base_perplexity"], color=BEFORE, label="unquantized")
    axes.plot(list(scores), [score["perplexity"] for score in scores.values()], ".-", color=AFTER)
    axes.legend()


def _draw_losses(axes: Axes, curves: dict[str, Any]) -> None:
    training = curves["training_loss"]
    axes.plot(range(1, len(training) + 1), training, color=BEFORE, linewidth=0.8, label="training")
    axes.plot(*curves["held_out_loss"].T[:2], ".-", color=AFTER, label="held out")
    axes.legend()


def training_curves(work: Worklist) -> list[Curve]:
    """Return the curves of the jobs that took steps, or of very many an even selection."""
    with_losses = (job for job, record in work.finished.items() if LOSSES in record.files)
    jobs = [job for job in with_losses if job.declaration.trains_a_layer]
    curves = (_curve(work, job) for job in jobs[:: max(1, -(-len(jobs) // MOST_CURVES))])
    return [curve for curve in curves if curve]


def _curve(work: Worklist, job: Job) -> Curve | None:
    losses = _losses(work, job)["training_loss"]
    if not len(finite := losses[np.isfinite(losses)].astype(float)):
        return None
    means = np.array([p.mean() for p in np.array_split(finite, min(MOST_POINTS, len(finite)))])
    reach = round(TREND_FRACTION * len(means))
    trend = np.array([means[max(0, n - reach) : n + reach + 1].mean() for n in range(len(means))])
    low, high = means.min(), means.max()

    def points(values: np.ndarray) -> str:
        across = np.linspace(0, Curve.WIDTH, len(values))
        down = MARGIN + (Curve.HEIGHT - 2 * MARGIN) * (high - values) / (high - low or 1)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))

    part = job.phase or (None if job.shard is None else f"shard {job.shard}")
    title = f"Layer {job.layer}" + (f", {part}" if part else "")
    outcome, metrics = "not kept", work.finished[job].metrics
    if metrics["kept"] == "trained" and (span := loss_span(metrics)):
        start, end = span
        outcome = f"held-out loss {end / start - 1:+.1%}"
    return Curve(title, len(losses), points(means), points(trend), high, low, outcome)
