"""The table that ends a run."""

import math
from pathlib import Path
from typing import Any

from gsqflow import display
from gsqflow.planning.loaders import ROUTES
from gsqflow.store.layout import EXPORT_FOLDERS


def print_summary(metrics: dict[str, Any], output: Path) -> None:
    table = display.table("", "original", "quantized")
    sizes = (metrics["base_model_bytes"], metrics["model_bytes"])
    table.add_row("Size", *map(display.size, sizes))
    table.add_row("Bits per quantized weight", "", f"{metrics['bits_per_weight']:.3f}")
    if (least := metrics.get("least_bits_per_weight", math.inf)) < metrics["bits_per_weight"]:
        table.add_row("The same at the grid's own width", "", f"{least:.3f}")
    table.add_row("Layers quantized", "", f"{metrics['quantized_layers']} of {metrics['layers']}")
    table.add_row("Perplexity", f"{metrics['base_perplexity']:.2f}", f"{metrics['perplexity']:.2f}")
    table.add_row("KL to the original", "", f"{metrics['kl']:.4f}")
    table.add_row("Top-1 agreement", "", f"{metrics['top1_agreement']:.1%}")
    console = display.console()
    console.print()
    console.print(table)
    windows = f"{metrics['windows']} windows of {metrics['length']} tokens"
    console.print(f"Measured on {metrics['text']}: {windows}, unseen in calibration.")
    for folder, stock in metrics.get("stock_loader", {"model": {}}).items():
        kind = "A dequantized copy" if folder == EXPORT_FOLDERS["dense"] else "The model"
        console.print(f"{kind} is in {output / folder}")
        if stock.get("problem"):
            console.print(f"Stock transformers misreads it. {ROUTES}", style="yellow")
