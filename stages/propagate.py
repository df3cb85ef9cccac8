"""Make the next layer's inputs: the packed layer's outputs, and the original layer's."""

from functools import partial

from gsqflow.activations.arrays import ORIGINAL, QUANTIZED
from gsqflow.activations.sets import RunBlock
from gsqflow.files import link_tree
from gsqflow.models.block import Block
from gsqflow.models.experts.routed import packed_experts
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.planning.graph.layers import PropagateSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: PropagateSettings, io: JobIO) -> Metrics:
    layer, two_streams = settings.layer, settings.streams == 2
    activations = io.inputs["activations"].activations()
    with io.model().block(layer) as block:
        if two_streams:
            link_tree(activations.targets(block.run).path, io.folder / ORIGINAL)
        if "pack" in io.inputs:
            quantized = packed_block(block, io.inputs["pack"].open(), io)
        elif activations.streams_differ:
            quantized = partial(block.run, parameters=io.init_gguf.fixed(block, ()))
        else:
            return {"streams": 1}
        inputs = activations.quantized
        outputs = inputs.create_alike(io.folder / (QUANTIZED if two_streams else ORIGINAL))
        inputs.transform_into(outputs, layer, quantized, f"Layer {layer}'s quantized output")
    return {"streams": settings.streams}


def packed_block(block: Block, pack: Checkpoint, io: JobIO) -> RunBlock:
    module = block.experts.local_name if block.experts else None
    names = [name for name in pack.keys if not name.startswith(f"{module}.")]
    parameters = {name: pack.read(name, device=io.device).float() for name in names}
    parameters |= io.init_gguf.fixed(block, (name.removesuffix(".weight") for name in names))
    has_experts = len(names) < len(pack.keys)
    read_experts = packed_experts(pack, module, io.device) if module and has_experts else None
    return partial(block.run, parameters=parameters, read_experts=read_experts)
