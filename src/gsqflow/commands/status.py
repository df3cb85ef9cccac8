"""`gsqflow status`: a grid of layers by stages."""

from typing import Any

from rich.table import Table

from gsqflow import display
from gsqflow.config.pins import describe
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.contest import describe_loss
from gsqflow.store.metrics import describe_losses
from gsqflow.store.publishing import EDITED

STATES_BY_URGENCY = ("failed", "damaged", "stopped", "running", "waiting")


def show(status: dict[str, Any]) -> None:
    console = display.console()
    by_layer: dict[int, dict[str, list[dict[str, Any]]]] = {}
    others = display.table("", "")
    for row in status["jobs"]:
        if row["layer"] is None:
            others.add_row(row["name"], _cell([row]))
        else:
            by_layer.setdefault(row["layer"], {}).setdefault(row["stage"], []).append(row)
    grids = (_grid(by_layer, on_experts) for on_experts in (False, True))
    for part in (*(grid for grid in grids if grid.rows), others):
        console.print(part)
        console.print()
    for row in status["jobs"]:
        for note in (row.get("progress"), row.get("error"), *row.get("warnings", ())):
            if note:
                console.print(f"{row['name']}: {note}")
        if row["state"] == "failed":
            console.print(f"Its log: {row['log']}")
        elif row["state"] == "damaged":
            console.print(f"Delete {row['folder']} and run again to recompute it.")
    for path in status["edited"]:
        console.print(f"{path} {EDITED}")
    if status["manifest_damage"]:
        console.print(status["manifest_damage"])
    if published := status["published"]:
        console.print(_published_line(published, status["output"]))
        if published["damage"]:
            remedy = " A run restores it." if published["is_current"] else ""
            console.print(f"{published['damage']}, so don't use that model.{remedy}")
    for damage in status["release_damage"]:
        console.print(f"{damage}, so don't upload the release. A run restores it.")
    line = f"{status['output']}: {status['state']}"
    if status["jobs_left"]:
        line += f", {status['jobs_left']} jobs left"
    if status["seconds_left"]:
        line += f", about {display.duration(status['seconds_left'])}"
    if metrics := status["metrics"]:
        line += (
            f", perplexity {metrics['base_perplexity']:.2f} -> {metrics['perplexity']:.2f} "
            f"on {metrics['text']}"
        )
    console.print(line)


def _published_line(published: dict[str, Any], output: str) -> str:
    paths = " and ".join(published["paths"])
    if published["is_current"]:
        return f"The model in {paths} is of this config."
    differences = describe(published["differences"])
    origin = f"an earlier config ({differences})" if differences else "an earlier run"
    outlook = "The next run puts this config's model in its place."
    if published["lost_contest"]:
        outlook = describe_loss(published["lost_contest"], output)
    elif published["is_held_back"]:
        outlook = "It stays until its successor is finished and scored."
    return f"The model in {paths} is of {origin}, made in attempt {published['attempt']}. {outlook}"


def _cell(rows: list[dict[str, Any]]) -> str:
    """Sum up a stage's jobs, of which there are several where it runs in shards or phases."""
    states = [row["state"] for row in rows]
    if all(row.get("seconds") is not None for row in rows):
        return display.duration(sum(row["seconds"] for row in rows))
    state = next((state for state in STATES_BY_URGENCY if state in states), "done")
    done = f" {states.count('done')}/{len(rows)}" if len(rows) > 1 and "done" in states else ""
    return ("." if state == "waiting" and not done else state) + done


def _grid(by_layer: dict[int, dict[str, list[dict[str, Any]]]], on_experts: bool) -> Table:
    """Return the grid of the stages of routed experts, or that of all others."""
    present = {stage for rows in by_layer.values() for stage in rows}
    stages = [n for n, stage in STAGES.items() if n in present and stage.on_experts == on_experts]
    trained = next((stage for stage in stages if STAGES[stage].trains), "")
    grid = display.table("layer", *stages, "held-out loss")
    for layer, rows in by_layer.items():
        if rows.keys() & stages:
            cells = [_cell(rows[stage]) if stage in rows else "" for stage in stages]
            grid.add_row(f"{layer:03d}", *cells, _losses(rows.get(trained, [])))
    return grid


def _losses(rows: list[dict[str, Any]]) -> str:
    """Describe the last phase's losses, or the sums over the shards once all are done."""
    metrics = [row.get("figures", {}) for row in rows if row["phase"] == rows[-1]["phase"]]
    return describe_losses(*metrics) if metrics and all(metrics) else ""
