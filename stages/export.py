"""Assemble the packed layers into model folders, read those back, and tabulate the layers."""

import logging

from gsqflow.export.dense import export_dense
from gsqflow.export.hf import export_hf
from gsqflow.export.layers import PackedLayer
from gsqflow.export.stock import stock_misreading
from gsqflow.export.tables import expert_rows, layer_rows, write_table
from gsqflow.export.verification import check_own_reading
from gsqflow.files import size_on_disk
from gsqflow.planning.loaders import ROUTES
from gsqflow.planning.sources import weight_files
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import export_folders

logger = logging.getLogger("gsqflow.export")

EXPORTERS = {"hf": export_hf, "dense": export_dense}


def run(job: Context) -> Figures:
    model = job.model()
    layers = [PackedLayer(model, job.config, int(role), job.pack(role)) for role in job.job.reads]
    folders, stock = export_folders(job.config.export), {}
    for name, folder in folders.items():
        EXPORTERS[name](model, layers, job.folder / folder)
        export = job.model(job.folder / folder)
        check_own_reading(export, layers)
        problem, checked = stock_misreading(export, layers)
        stock[folder] = {"problem": problem, "layers": checked}
        if problem:
            logger.warning("Stock transformers misreads %s/: %s. %s", folder, problem, ROUTES)

    figures = {layer.number: job.record(str(layer.number)).figures for layer in layers}
    rows = layer_rows(figures)
    write_table(job.folder / "layers.csv", rows)
    if experts := expert_rows(figures):
        write_table(job.folder / "experts.csv", experts)
    weights = sum(row["weights"] for row in rows)
    # Layers that were packed before there was a narrower grid don't state it.
    least_bytes = sum(row.get("least_bytes") or row["packed_bytes"] for row in rows)
    return {
        "bits_per_weight": 8 * sum(row["packed_bytes"] for row in rows) / weights,
        "least_bits_per_weight": 8 * least_bytes / weights,
        "quantized_weights": weights,
        "quantized_layers": len(rows),
        "layers": len(model.blocks),
        "model_bytes": sum(
            map(size_on_disk, weight_files(job.folder / next(iter(folders.values()))))
        ),
        "base_model_bytes": sum(map(size_on_disk, weight_files(model.folder))),
        "stock_loader": stock,
    }
