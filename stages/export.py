"""Assemble the packed layers into the exports, read those back, and tabulate the layers."""

import logging

from gsqflow.export.dense import export_dense
from gsqflow.export.gguf_model import export_gguf
from gsqflow.export.hf import export_hf
from gsqflow.export.layers import PackedLayer
from gsqflow.export.paths import export_paths
from gsqflow.export.stock import stock_misreading
from gsqflow.export.tables import expert_rows, layer_rows, write_table
from gsqflow.export.verification import check_own_reading
from gsqflow.files import size_on_disk
from gsqflow.jobs.inputs import Input
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.checkpoint import Checkpoint
from gsqflow.models.sources import weight_files
from gsqflow.pipeline.loaders import ROUTES
from gsqflow.pipeline.result_files import EXPERTS_TABLE, LAYERS_TABLE, distilled_folder
from gsqflow.pipeline.stages.finish import ExportSettings

logger = logging.getLogger("gsqflow.export")

EXPORTERS = {"hf": export_hf, "dense": export_dense}


def run(settings: ExportSettings, io: JobIO) -> Metrics:
    model = io.model()
    packs = dict(zip((each.layer for each in settings.layers), io.several("packs"), strict=True))
    layers = [
        PackedLayer(
            model, each.schemes(io.allocation), final_pack(io, each.layer, packs[each.layer])
        )
        for each in settings.layers
    ]
    paths, sizes, stock = export_paths(settings.formats), {}, {}
    for name, path in paths.items():
        if name == "gguf":
            gguf, init_gguf = settings.gguf, io.sources.init_gguf
            sizes[name] = export_gguf(
                model, layers, gguf.name, gguf.avoid, init_gguf, io.folder / path
            )
            continue
        EXPORTERS[name](model, layers, io.folder / path)
        export = io.model(io.folder / path)
        check_own_reading(export, layers)
        sizes[name] = {"model_bytes": sum(map(size_on_disk, weight_files(export.folder)))}
        if export.checkpoint.factored:  # which no stock loader is meant to read
            continue
        problem, checked = stock_misreading(export, layers)
        stock[path] = {"problem": problem, "layers": checked}
        if problem:
            logger.warning("Stock transformers misreads %s/: %s. %s", path, problem, ROUTES)

    metrics = {layer: pack.metrics for layer, pack in packs.items()}
    rows = layer_rows(metrics)
    write_table(io.folder / LAYERS_TABLE, rows)
    if experts := expert_rows(metrics):
        write_table(io.folder / EXPERTS_TABLE, experts)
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


def final_pack(io: JobIO, layer: int, pack: Input) -> Checkpoint:
    """Return the distilled layer if there is one, and else the packed one."""
    if (distilled := io.inputs.get("distill")) and distilled.metrics["kept"] == "distilled":
        return Checkpoint(sorted((distilled.folder / distilled_folder(layer)).iterdir()))
    return pack.open()
