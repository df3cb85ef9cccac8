"""Make the next layer's inputs: the packed layer's outputs, and the original layer's."""

from gsqflow.files import link_tree
from gsqflow.quant.block import QuantizedBlock
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import ORIGINAL, QUANTIZED
from gsqflow.tensor_files import PACKED


def run(job: Context) -> Figures:
    activations = job.activations()
    with job.model().block(job.layer) as block:
        link_tree(activations.targets(block).path, job.folder / ORIGINAL)
        if "pack" not in job.job.reads:
            return {"streams": 1}
        parameters = QuantizedBlock.from_packed(job.load("pack", PACKED)).parameters()
        inputs = activations.quantized
        outputs = inputs.create_alike(job.folder / QUANTIZED)
        inputs.transform_into(outputs, lambda hidden: block(hidden, parameters))
    return {"streams": 2}
