"""Take the Hessian of the head's inputs, in the original model."""

from gsqflow.methods.gptq.tables import head_hessian
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.planning.graph.tables import HeadHessianSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: HeadHessianSettings, io: JobIO) -> Metrics:
    tokens = io.inputs["tokens"].tokens()[: settings.hessian.sequences]
    hessian = head_hessian(io.model(), tokens, settings.hessian.limit_outliers, io.report)
    io.save(STATISTICS, {"hessian": hessian})
    return {"tokens": tokens.numel()}
