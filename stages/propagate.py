"""Make the next layer's inputs: the packed layer's outputs, and the original layer's."""

from functools import partial

from gsqflow.files import link_tree
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.experts import packed_experts
from gsqflow.store.layout import ORIGINAL, QUANTIZED


def run(job: JobIO) -> Metrics:
    activations, two_streams = job.activations(), "streams" not in job.settings
    with job.model().block(job.layer) as block:
        if two_streams:
            link_tree(activations.targets(block.run).path, job.folder / ORIGINAL)
        if "pack" in job.job.reads:
            pack, read_experts = job.pack("pack"), None
            module = block.experts.local_name if block.experts else None
            if module and job.schemes([module]):
                read_experts = packed_experts(pack, module, job.device)
            names = (name for name in pack.keys if not name.startswith(f"{module}."))
            parameters = {name: pack.read(name, device=job.device).float() for name in names}
            parameters |= job.unrefined(block, job.schemes(block.linears))
            quantized = partial(block.run, parameters=parameters, read_experts=read_experts)
        elif activations.streams_differ:
            quantized = partial(block.run, parameters=job.unrefined(block, ()))
        else:
            return {"streams": 1}
        inputs = activations.quantized
        outputs = inputs.create_alike(job.folder / (QUANTIZED if two_streams else ORIGINAL))
        inputs.transform_into(
            outputs, job.layer, quantized, f"Layer {job.layer}'s quantized output"
        )
    return {"streams": 1 + two_streams}
