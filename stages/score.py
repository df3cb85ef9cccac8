"""Score the model as it stands: quantized up to a layer, and the rest as it was."""

from gsqflow.evaluation.scoring import score
from gsqflow.export.layers import PackedLayer, with_layers
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.pipeline.settings import PackedLayers


def run(settings: PackedLayers, io: JobIO) -> Metrics:
    original = io.model()
    layers = [
        PackedLayer(original, each.schemes(io.allocation), pack.open())
        for each, pack in zip(settings.layers, io.several("packs"), strict=True)
    ]
    so_far = io.model(checkpoint=with_layers(io.init_gguf.file or original.checkpoint, layers))
    return score(so_far, original, io.inputs["tokens"].tokens(), io.report)
