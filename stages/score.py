"""Score the model as it stands: quantized up to a layer, and the rest as it was."""

from gsqflow.evaluation.scoring import score
from gsqflow.export.layers import PackedLayer, with_layers
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.tensor_files import TOKENS


def run(job: JobIO) -> Metrics:
    original, windows = job.model(), job.load("tokens", TOKENS)["tokens"].long()
    roles = (role for role in job.job.reads if role.isdecimal())
    layers = [PackedLayer(original, job.config, int(role), job.pack(role)) for role in roles]
    partial = job.model(checkpoint=with_layers(job.start_file or original.checkpoint, layers))
    return score(partial, original, windows, job.report)
