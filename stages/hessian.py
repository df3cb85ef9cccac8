"""Take the statistics of each distinct input of a layer's linears."""

import torch

from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.quant.hessian import InputStatistics
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import STATISTICS


@torch.no_grad()
def run(job: Context) -> Figures:
    activations, count = job.activations(), job.settings["sequences"]
    original, quantized = activations.original, activations.quantized
    statistics: dict[tuple[str, ...], InputStatistics] = {}
    # The original block's outputs fall out of this pass, and are kept as the training targets.
    with (
        job.model().block(job.layer) as block,
        activations.writing_targets(LINEAR_TARGETS if block.experts else TARGETS) as targets,
    ):
        chosen = job.schemes(block.linears)
        for sequences in original.passes():
            used = len([sequence for sequence in sequences if sequence < count])
            if not used and targets is None:
                break
            with block_precision(job.device):
                outputs, inputs = block.trace(original.read_states(sequences, job.layer))
                drifted = None
                if used and activations.streams_differ:
                    drifted = block.inputs(quantized.read_states(sequences, job.layer))
            if targets is not None:
                targets.write_states(sequences, outputs, activations.targets_name)
            for readers, values in inputs.items() if used else ():
                if not (names := tuple(name for name in readers if name in chosen)):
                    continue
                if names not in statistics:
                    statistics[names] = InputStatistics(values.shape[-1], job.device)
                clean = values.reshape(len(sequences), -1, values.shape[-1])
                if drifted is None:
                    statistics[names].add(clean[:used], None)
                else:
                    statistics[names].add(
                        drifted[readers].reshape(clean.shape)[:used], clean[:used]
                    )
            job.report(sequences[-1] + 1, original.shape[0])

    tensors: dict[str, torch.Tensor] = {}
    for names, sums in statistics.items():
        tensors |= {f"{names[0]}.hessian": sums.hessian, f"{names[0]}.drift": sums.drift}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise GsqflowError(f"Layer {job.layer}'s {name} holds NaN or infinite values.")
    job.save(STATISTICS, tensors)
    return {"shared_inputs": list(statistics), "tokens": count * original.shape[1]}
