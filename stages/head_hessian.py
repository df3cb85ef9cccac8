"""Take the Hessian of the head's inputs, in the original model."""

from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.gptq.token_tables import head_hessian
from gsqflow.pipeline.result_files import STATISTICS
from gsqflow.pipeline.stages.token_tables import HeadHessianSettings


def run(settings: HeadHessianSettings, io: JobIO) -> Metrics:
    tokens = io.inputs["tokens"].tokens()[: settings.hessian.sequences]
    hessian = head_hessian(io.model(), tokens, settings.hessian.limit_outliers, io.report)
    io.save(STATISTICS, {"hessian": hessian})
    return {"tokens": tokens.numel()}
