"""Assemble the packed layers into the exports, read those back, and tabulate the layers."""

import logging

from gsqflow.export.dense import export_dense
from gsqflow.export.gguf_model import export_gguf
from gsqflow.export.hf import export_hf
from gsqflow.export.layers import PackedLayer
from gsqflow.export.stock import stock_misreading
from gsqflow.export.tables import expert_rows, layer_rows, write_table
from gsqflow.export.verification import check_own_reading
from gsqflow.files import size_on_disk
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.checkpoint import Checkpoint
from gsqflow.models.sources import weight_files
from gsqflow.pipeline.loaders import ROUTES
from gsqflow.store.layout import distilled_folder, export_paths

logger = logging.getLogger("gsqflow.export")

EXPORTERS = {"hf": export_hf, "dense": export_dense}


def run(job: JobIO) -> Metrics:
    model = job.model()
    numbers = [int(role) for role in job.job.reads if role.isdecimal()]
    layers = [PackedLayer(model, job.config, number, final_pack(job, number)) for number in numbers]
    paths, sizes, stock = export_paths(job.config.export), {}, {}
    for name, path in paths.items():
        if name == "gguf":
            start = job.spec.start_file
            sizes[name] = export_gguf(model, layers, job.config, start, job.folder / path)
            continue
        EXPORTERS[name](model, layers, job.folder / path)
        export = job.model(job.folder / path)
        check_own_reading(export, layers)
        sizes[name] = {"model_bytes": sum(map(size_on_disk, weight_files(export.folder)))}
        if export.checkpoint.factored:  # which no stock loader is meant to read
            continue
        problem, checked = stock_misreading(export, layers)
        stock[path] = {"problem": problem, "layers": checked}
        if problem:
            logger.warning("Stock transformers misreads %s/: %s. %s", path, problem, ROUTES)

    metrics = {layer.number: job.record(str(layer.number)).metrics for layer in layers}
    rows = layer_rows(metrics)
    write_table(job.folder / "layers.csv", rows)
    if experts := expert_rows(metrics):
        write_table(job.folder / "experts.csv", experts)
    weights = sum(row["weights"] for row in rows)
    # Layers that were packed before there was a narrower grid don't state it.
    least_bytes = sum(row.get("least_bytes") or row["packed_bytes"] for row in rows)
    packed_bytes, scored = sum(row["packed_bytes"] for row in rows), next(iter(sizes.values()))
    return {
        "bits_per_weight": scored.get("bits_per_weight", 8 * packed_bytes / weights),
        "least_bits_per_weight": 8 * least_bytes / weights,
        "quantized_weights": weights,
        "quantized_layers": len(rows),
        "layers": len(model.blocks),
        "model_bytes": scored["model_bytes"],
        "base_model_bytes": sum(map(size_on_disk, weight_files(model.folder))),
        "stock_loader": stock,
    } | ({"gguf": sizes["gguf"]} if "gguf" in sizes else {})


def final_pack(job: JobIO, layer: int) -> Checkpoint:
    """Return the distilled layer if there is one, and else the packed one."""
    if "distill" in job.job.reads and job.record("distill").metrics["kept"] == "distilled":
        return Checkpoint(sorted((job.input("distill") / distilled_folder(layer)).iterdir()))
    return job.pack(str(layer))
