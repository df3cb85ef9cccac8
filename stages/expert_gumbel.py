"""Train a shard of a layer's experts on their share of the router-weighted output."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.experts import STACKS, routed_output
from gsqflow.quant.loss import CHANNEL_SEQUENCES, NormalizedError
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.training import improve
from gsqflow.tensor_files import WEIGHTS


def run(job: Context) -> Figures:
    start = QuantizedBlock.from_tensors(job.load("gptq", WEIGHTS))
    numbers, experts, routed = job.job.experts, job.experts(), job.routed()
    originals = experts.read(numbers)
    measured = range(job.config.data.sequences)[:CHANNEL_SEQUENCES]
    error = NormalizedError([routed.channel_powers(measured)])

    def objective(parameters: dict[str, Tensor], sequences: Sequence[int]) -> Iterator[Tensor]:
        stacks = {name: parameters[f"{name}.weight"] for name in STACKS}
        for batch in routed.batches(sequences, numbers):
            with block_precision(job.device):
                with torch.no_grad():
                    targets = routed_output(
                        batch.original, batch.dispatch, originals, experts.activate
                    )
                outputs = routed_output(batch.quantized, batch.dispatch, stacks, experts.activate)
            # The other tokens count as zeros, so that the shards' losses add up.
            share = len(outputs) / (len(sequences) * routed.length)
            yield error(outputs, targets, batch.power) * share

    figures = improve(job, start, dict.fromkeys(STACKS, job.settings["bits"]), objective)
    return figures | {"module": experts.local_name, "tokens": job.record("gptq").figures["tokens"]}
