"""Assemble the packed layers into the exports, read those back, and tabulate the layers."""

from gsqflow.export.csv_files import expert_rows, layer_rows, write_table
from gsqflow.export.declarations import GGUF, exports_of
from gsqflow.export.exporters import exporter_of
from gsqflow.export.gguf_extras import write_extras
from gsqflow.export.gguf_file import GgufOptions
from gsqflow.files import size_on_disk
from gsqflow.gguf import type_file
from gsqflow.gguf.header import read_header
from gsqflow.models.sources.model_files import weight_files
from gsqflow.planning.graph.finish import ExportSettings
from gsqflow.planning.graph.result_files import EXPERTS_TABLE, LAYERS_TABLE, PLACES
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: ExportSettings, io: JobIO) -> Metrics:
    packed = io.packed_parts(settings.layers)
    sizes, stock = {}, {}
    for export in exports_of(settings.formats):
        exporter, path = exporter_of(export, gguf_options(settings, io)), io.folder / export.path
        exporter.write(packed, path)
        sizes[export.name] = exporter.verify(packed, path)
        if checked := exporter.check_in_transformers(packed, path):
            stock[export.path] = checked
    if GGUF.name in sizes:  # a padded file's bits count for the weights of the user's own model
        sizes[GGUF.name]["bits_per_weight"] *= io.sources.growth
    if GGUF.name in settings.formats:
        write_extras(packed.original, path := io.folder / GGUF.path, io.places)
        (io.folder / type_file.NAME).write_text(
            type_file.type_file_text(read_header(path)), "utf-8"
        )
    if io.places:  # for the jobs that read the file
        io.places.save(io.folder / PLACES)

    packs = zip(packed.layers, io.several("packs"), strict=True)
    metrics = {layer.number: pack.metrics for layer, pack in packs}
    rows = layer_rows(metrics)
    write_table(io.folder / LAYERS_TABLE, rows)
    if experts := expert_rows(metrics):
        write_table(io.folder / EXPERTS_TABLE, experts)
    parts = rows + [table.metrics for table in io.several("tables")]
    weights = sum(part["weights"] for part in parts)
    # Layers that were packed before there was a narrower grid don't state it.
    least_bytes = sum(part.get("least_bytes") or part["packed_bytes"] for part in parts)
    packed_bytes, scored = sum(part["packed_bytes"] for part in parts), next(iter(sizes.values()))
    weights = round(weights / io.sources.growth)
    bits, least = (8 * size / weights if weights else 16.0 for size in (packed_bytes, least_bytes))
    return {
        "bits_per_weight": scored.get("bits_per_weight", bits),
        "least_bits_per_weight": least,
        "quantized_weights": weights,
        "quantized_layers": len(rows),
        "layers": len(packed.original.blocks),
        "model_bytes": scored["model_bytes"],
        "base_model_bytes": sum(map(size_on_disk, weight_files(io.sources.original_model))),
        "stock_loader": stock,
    } | {name: size for name, size in sizes.items() if "bits_per_weight" in size}


def gguf_options(settings: ExportSettings, io: JobIO) -> GgufOptions:
    return GgufOptions(
        places=io.places,
        base=io.base_gguf() if io.places else io.sources.init_gguf,
        keeps_base="compare" in io.inputs and io.inputs["compare"].metrics["kept"] == "file",
        avoid=settings.gguf.avoid,
        name=settings.gguf.name,
        plain=settings.gguf.plain,
        multi_token=settings.gguf.multi_token or io.allocation.multi_token,
        patterns=settings.gguf.patterns,
        origin=io.sources.origin,
        most_bytes=settings.target_size,
    )
