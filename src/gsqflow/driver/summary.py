"""The table that ends a run."""

from gsqflow import display
from gsqflow.export.declarations import exports_of
from gsqflow.planning.notices import ROUTES
from gsqflow.report.facts import (
    TEXT_COLUMNS,
    in_llama_cpp,
    measured_on,
    quality_rows,
    stock_files,
    text_rows,
)
from gsqflow.store.publishing import failed_check
from gsqflow.store.worklist import Worklist


def print_summary(work: Worklist) -> None:
    metrics, output = work.finished[work.plan.jobs["evaluate"]].metrics, work.layout.root
    console = display.console()
    console.print()
    console.print(display.table("", "original", "quantized", rows=quality_rows(work)))
    console.print(measured_on(work))
    if work.plan.config.eval.texts:
        console.print(display.table(*TEXT_COLUMNS, rows=text_rows(work)))
    for each in (each for each in stock_files(work) if each["file"]):
        size = display.size(each["bytes"])
        console.print(f"llama-quantize's {each['name']} takes {size}, at a KL of {each['kl']:.4f}.")
    if work.is_held_back:
        console.print(held_back_notice(work), style="red")
        output = work.layout.folder(work.plan.jobs["export"])
    for export in exports_of(work.plan.config.export):
        console.print(f"{export.title} is in {output / export.path}")
        if metrics.get("stock_loader", {}).get(export.path, {}).get("problem"):
            console.print(f"Stock transformers misreads it. {ROUTES}", style="yellow")
    if checked := in_llama_cpp(work):
        console.print(checked)


def held_back_notice(work: Worklist) -> str:
    problem = failed_check(work.finished[work.plan.jobs["evaluate"]].metrics)
    return (
        f"The new export failed its check in llama.cpp: {problem}. So the model in "
        f"{work.layout.root} is still the earlier one. If llama.cpp was at fault, `gsqflow rerun "
        "CONFIG --stage evaluate` checks again. To replace the model all the same, move it away "
        "and run again."
    )
