"""Train a shard of a layer's experts on their share of the router-weighted output."""

from functools import partial

from gsqflow.objectives.experts import ExpertObjective
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.training import improve
from gsqflow.tensor_files import WEIGHTS


def run(job: Context) -> Figures:
    start, experts, training = job.weights("gptq"), job.experts(), job.config.data.sequences
    objective = partial(ExpertObjective, experts, job.job.experts, job.routed(), training)
    scheme = job.schemes([experts.local_name])[experts.local_name]
    trained, figures = improve(job, start, dict.fromkeys(start.linears, scheme), objective)
    job.save(WEIGHTS, trained.tensors())
    return figures | {"module": experts.local_name, "tokens": job.record("gptq").figures["tokens"]}
