"""Train a layer's linears, other than its routed experts, on the block's output."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.loss import CHANNEL_SEQUENCES, NormalizedError, channel_power
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.training import improve
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import WEIGHTS


def run(job: Context) -> Figures:
    start = QuantizedBlock.from_tensors(job.load("gptq", WEIGHTS))
    activations = job.activations()
    with job.model().block(job.layer) as block:
        inputs = activations.quantized
        targets = activations.targets(
            partial(map, block), LINEAR_TARGETS if block.experts else TARGETS
        )
        measured = targets.passes(range(job.config.data.sequences)[:CHANNEL_SEQUENCES])
        error = NormalizedError(map(channel_power, map(targets.read, measured)))

        def objective(parameters: dict[str, Tensor], batch: Sequence[int]) -> Iterator[Tensor]:
            for sequences in inputs.passes(batch):
                with block_precision(job.device):
                    outputs = block(inputs.read_states(sequences, job.layer), parameters).hidden
                yield error(outputs, targets.read(sequences)) * len(sequences) / len(batch)

        bits = {name: scheme.bits for name, scheme in job.schemes(start.linears).items()}
        return improve(job, start, bits, objective)
