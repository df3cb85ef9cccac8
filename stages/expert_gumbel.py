"""Train a shard of a layer's experts on their share of the router-weighted output."""

from functools import partial

from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.jobs.training import improve
from gsqflow.tensor_files import WEIGHTS
from gsqflow.training.objectives.experts import ExpertObjective


def run(job: JobIO) -> Metrics:
    start, experts, training = job.weights("gptq"), job.experts(), job.config.data.sequences
    objective = partial(ExpertObjective, experts, job.job.experts, job.routed(), training)
    scheme = job.schemes([experts.local_name])[experts.local_name]
    trained, metrics = improve(job, start, dict.fromkeys(start.linears, scheme), objective)
    job.save(WEIGHTS, trained.tensors())
    return metrics | {"module": experts.local_name, "tokens": job.record("gptq").metrics["tokens"]}
