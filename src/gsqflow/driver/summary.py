"""The table that ends a run."""

from gsqflow import display
from gsqflow.export.declarations import exports_of
from gsqflow.planning.graph.baseline import BASELINE_FILE
from gsqflow.report.facts import (
    TEXT_COLUMNS,
    in_engines,
    measured_on,
    quality_rows,
    reference_name,
    stock_files,
    text_rows,
)
from gsqflow.store.contest import describe_contest, describe_loss
from gsqflow.store.publishing import CONTEST
from gsqflow.store.worklist import Worklist


def print_summary(work: Worklist) -> None:
    console = display.console()
    console.print()
    console.print(display.table("", reference_name(work), "quantized", rows=quality_rows(work)))
    console.print(measured_on(work))
    if work.plan.config.eval.texts:
        console.print(display.table(*TEXT_COLUMNS, rows=text_rows(work)))
    for each in (each for each in stock_files(work) if each["file"]):
        size = display.size(each["bytes"])
        console.print(f"llama-quantize's {each['name']} takes {size}, at a KL of {each['kl']:.4f}.")
    for job in (job for job in work.finished if job.declaration is BASELINE_FILE):
        if "kl" in (each := work.finished[job].metrics):
            size = display.size(each["bytes"])
            console.print(f"{each['name']} takes {size}, at a KL of {each['kl']:.4f}.")
    folder = work.layout.folder(work.plan.jobs["export"]) if work.lost_contest else work.layout.root
    for export in exports_of(work.plan.config.export):
        console.print(f"{export.title} is in {folder / export.path}")
        stock = work.finished[work.plan.jobs["export"]].metrics.get("stock_loader", {})
        if stock.get(export.path, {}).get("refusal"):
            console.print("Stock transformers won't load it. `gsqflow.load` does.")
    if checked := in_engines(work):
        console.print(checked)
    print_contest(work)


def print_contest(work: Worklist, prefix: str = "") -> None:
    scores = work.finished.get(work.plan.jobs["evaluate"])
    if lost := work.lost_contest:
        display.warn(prefix + describe_loss(lost, str(work.layout.root)))
    elif scores and CONTEST in scores.metrics:
        display.console().print(prefix + describe_contest(scores.metrics[CONTEST]))
