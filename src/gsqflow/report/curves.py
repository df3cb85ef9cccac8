"""A small panel for each training job's loss, since the curves of many layers tangle in one."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.store.metrics import loss_curves, loss_span
from gsqflow.store.worklist import Worklist

MOST_POINTS, MOST_CURVES = 80, 128
MARGIN = 13  # above and below a curve, for its labels
TREND_FRACTION = 0.1  # of the steps on each side, which the running mean takes in


@dataclass(frozen=True)
class Curve:
    WIDTH: ClassVar[int] = 160
    HEIGHT: ClassVar[int] = 90

    title: str
    steps: int
    losses: str  # the points of an SVG polyline
    trend: str  # likewise
    highest: str
    lowest: str
    outcome: str


def training_curves(work: Worklist) -> list[Curve]:
    """Return the curves of the jobs that took steps, or of very many an even selection."""
    with_losses = (job for job, record in work.finished.items() if LOSSES in record.files)
    jobs = [job for job in with_losses if job.declaration.trains_a_layer]
    curves = (_curve(work, job) for job in jobs[:: max(1, -(-len(jobs) // MOST_CURVES))])
    return [curve for curve in curves if curve]


def _curve(work: Worklist, job: Job) -> Curve | None:
    losses = loss_curves(work.results.require(job, verify=False)[0])["training_loss"]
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
    return Curve(
        title=f"Layer {job.layer}" + (f", {part}" if part else ""),
        steps=len(losses),
        losses=points(means),
        trend=points(trend),
        highest=f"{high:.3g}",
        lowest=f"{low:.3g}",
        outcome=_outcome(work, job),
    )


def _outcome(work: Worklist, job: Job) -> str:
    metrics = work.finished[job].metrics
    if metrics["kept"] != "trained":
        return "not kept"
    start, end = loss_span(metrics)
    return f"held-out loss {end / start - 1:+.1%}"
