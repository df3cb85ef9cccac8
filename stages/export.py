"""Assemble the packed layers into the exports, read those back, and tabulate the layers."""

import logging
from pathlib import Path

from gsqflow.export.csv_files import expert_rows, layer_rows, write_table
from gsqflow.export.exporters import FOLDER_EXPORTERS
from gsqflow.export.gguf_base import PlacedWeights, write_over_base
from gsqflow.export.gguf_model import GgufTensors, write_gguf
from gsqflow.export.layers import PackedLayer
from gsqflow.export.packed_tables import PackedTable
from gsqflow.export.paths import export_paths
from gsqflow.export.stock import stock_misreading
from gsqflow.export.verification import check_own_reading
from gsqflow.files import size_on_disk
from gsqflow.gguf.assembly import merge_parts
from gsqflow.gguf.checkpoint import GgufCheckpoint
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.model_files import weight_files
from gsqflow.planning.graph.finish import ExportSettings
from gsqflow.planning.graph.result_files import EXPERTS_TABLE, LAYERS_TABLE, PLACES
from gsqflow.planning.notices import ROUTES
from gsqflow.stage_io.io import JobIO, Metrics

logger = logging.getLogger("gsqflow.export")


def run(settings: ExportSettings, io: JobIO) -> Metrics:
    model = io.model()
    packs = dict(zip((each.layer for each in settings.layers), io.several("packs"), strict=True))
    layers = io.packed_layers(model, settings.layers)
    tables = io.packed_tables(model)
    paths, sizes, stock = export_paths(settings.formats), {}, {}
    for name, path in paths.items():
        if name == "gguf":
            sizes[name] = gguf_file(settings, io, model, layers, tables, io.folder / path)
            continue
        FOLDER_EXPORTERS[name](model, layers, tables, io.folder / path)
        export = io.model(io.folder / path)
        check_own_reading(export, layers, tables)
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
    parts = rows + [table.metrics for table in io.several("tables")]
    weights = sum(part["weights"] for part in parts)
    # Layers that were packed before there was a narrower grid don't state it.
    least_bytes = sum(part.get("least_bytes") or part["packed_bytes"] for part in parts)
    packed_bytes, scored = sum(part["packed_bytes"] for part in parts), next(iter(sizes.values()))
    bits, least = (8 * size / weights if weights else 16.0 for size in (packed_bytes, least_bytes))
    if settings.target_size and scored["model_bytes"] > settings.target_size:
        logger.warning("The export takes %d bytes, more than target_size.", scored["model_bytes"])
    return {
        "bits_per_weight": scored.get("bits_per_weight", bits),
        "least_bits_per_weight": least,
        "quantized_weights": weights,
        "quantized_layers": len(rows),
        "layers": len(model.blocks),
        "model_bytes": scored["model_bytes"],
        "base_model_bytes": sum(map(size_on_disk, weight_files(model.folder))),
        "stock_loader": stock,
    } | ({"gguf": sizes["gguf"]} if "gguf" in sizes else {})


def gguf_file(
    settings: ExportSettings,
    io: JobIO,
    model: BlockModel,
    layers: list[PackedLayer],
    tables: list[PackedTable],
    path: Path,
) -> Metrics:
    gguf, init_gguf = settings.gguf, io.sources.init_gguf
    tensors = GgufTensors(model, layers, tables, gguf.avoid)
    is_ours = "compare" not in io.inputs or io.inputs["compare"].metrics["kept"] != "file"
    if places := io.places:
        write_over_base(io.base_gguf(), places, tensors, path)
        places.save(io.folder / PLACES)
    elif init_gguf:
        merge_parts(init_gguf, path)
        if is_ours:
            tensors.write_into(path)
    else:
        write_gguf(model, tensors.packed, gguf.plain | tensors.types, gguf.name, path)
    written = PlacedWeights(path, places, model) if places else GgufCheckpoint(path, model)
    if is_ours:
        tensors.verify(written)
    return tensors.metrics(path, written)
