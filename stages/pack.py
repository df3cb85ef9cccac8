"""Pack a layer's codes at their true bit width."""

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.packing import PACKED_PARTS, SHAPE
from gsqflow.runner.context import Context, Figures
from gsqflow.tensor_files import PACKED, WEIGHTS


def run(job: Context) -> Figures:
    block = QuantizedBlock.from_tensors(job.load("gumbel", WEIGHTS))
    tensors = block.packed(job.settings["bits"])
    job.save(PACKED, tensors)
    weights = sum(weight.codes.numel() for weight in block.linears.values())
    size = sum(
        tensor.nbytes
        for name, tensor in tensors.items()
        if name.endswith(PACKED_PARTS) and not name.endswith(SHAPE)
    )
    layout = job.config.recipe(job.layer).quant.model_dump()
    return layout | {"weights": weights, "packed_bytes": size} | job.record("gumbel").figures
