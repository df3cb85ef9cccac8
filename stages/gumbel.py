"""Train a layer's linears, other than its routed experts, on the block's output."""

from functools import partial

from gsqflow.objectives.block import BlockObjective
from gsqflow.quant.block import QuantizedBlock
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.training import improve
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import WEIGHTS


def run(job: Context) -> Figures:
    start = QuantizedBlock.from_tensors(job.load("gptq", WEIGHTS))
    activations, training = job.activations(), job.config.data.sequences
    bits = {name: scheme.bits for name, scheme in job.schemes(start.linears).items()}
    with job.model().block(job.layer) as block:
        targets = activations.targets(
            partial(map, block), LINEAR_TARGETS if block.experts else TARGETS
        )
        objective = partial(
            BlockObjective, block, start.linears, activations.quantized, targets, training
        )
        return improve(job, start, bits, objective)
