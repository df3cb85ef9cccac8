"""Train a shard of a layer's experts on their share of the router-weighted output."""

from functools import partial

from gsqflow.objectives.experts import ExpertObjective
from gsqflow.quant.block import QuantizedBlock
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.training import improve
from gsqflow.tensor_files import WEIGHTS


def run(job: Context) -> Figures:
    start = QuantizedBlock.from_tensors(job.load("gptq", WEIGHTS))
    experts, training = job.experts(), job.config.data.sequences
    objective = partial(ExpertObjective, experts, job.job.experts, job.routed(), training)
    figures = improve(job, start, dict.fromkeys(start.linears, job.settings["bits"]), objective)
    return figures | {"module": experts.local_name, "tokens": job.record("gptq").figures["tokens"]}
