"""Score the model as it stands: quantized up to a layer, and the rest as it was."""

from gsqflow.evaluation.scoring import score
from gsqflow.planning.graph.settings import PackedLayers
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: PackedLayers, io: JobIO) -> Metrics:
    so_far = io.quantized_model(settings.layers)
    text = io.inputs["tokens"]
    return score(so_far, io.original_model(), text.tokens(), io.report, scored=text.scored())
