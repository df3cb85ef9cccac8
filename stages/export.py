"""Assemble the packed layers into a model folder, and tabulate the layers."""

import csv

from gsqflow.export.hf import export_hf
from gsqflow.files import size_on_disk
from gsqflow.planning.sources import weight_files
from gsqflow.runner.context import Context, Figures
from gsqflow.tensor_files import PACKED


def run(job: Context) -> Figures:
    schemes = {int(layer): job.config.recipe(int(layer)).quant for layer in job.job.reads}
    model, target = job.model(), job.folder / "model"
    export_hf(model, schemes, lambda layer: job.load(str(layer), PACKED), target)

    rows = [{"layer": layer} | job.record(str(layer)).figures for layer in schemes]
    with (job.folder / "layers.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    weights = sum(row["weights"] for row in rows)
    return {
        "bits_per_weight": 8 * sum(row["packed_bytes"] for row in rows) / weights,
        "quantized_weights": weights,
        "quantized_layers": len(rows),
        "layers": len(model.blocks),
        "model_bytes": sum(map(size_on_disk, weight_files(target))),
        "base_model_bytes": sum(map(size_on_disk, weight_files(model.folder))),
    }
