"""Make the next layer's inputs: the packed layer's outputs, and the original layer's."""

from contextlib import ExitStack
from functools import cache, partial

from gsqflow.activations.arrays import ORIGINAL, QUANTIZED
from gsqflow.activations.sets import RunBlock
from gsqflow.files import link_tree
from gsqflow.formats.block import QuantizedBlock
from gsqflow.models.block import Block
from gsqflow.models.experts.routed import packed_experts
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.planning.graph.layers import PropagateSettings
from gsqflow.planning.graph.result_files import PACKED
from gsqflow.stage_io.inputs import Input
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: PropagateSettings, io: JobIO) -> Metrics:
    layer, two_streams = settings.layer, settings.streams == 2
    activations, pack = io.inputs["activations"].activations(), io.inputs.get("pack")
    path = io.folder / (QUANTIZED if two_streams else ORIGINAL)
    # Earlier jobs have often made both streams, and then the model isn't even opened.
    with ExitStack() as held:
        block = cache(lambda: held.enter_context(io.model().block(layer)))
        if two_streams:
            targets = activations.targets(lambda batches: block().run(batches))
            link_tree(targets.path, io.folder / ORIGINAL)
        if pack is None and not activations.streams_differ:
            return {"streams": 1}
        if pack is None:
            quantized: RunBlock = partial(block().run, parameters=io.init_gguf.fixed(block(), ()))
        elif activations.take_solved(partial(packed_digest, pack), path):
            return {"streams": settings.streams}
        else:
            quantized = packed_block(block(), pack.open(), io)
        inputs = activations.quantized
        inputs.transform_into(inputs.create_alike(path), layer, quantized, activations.outputs_name)
    return {"streams": settings.streams}


def packed_digest(pack: Input) -> str:
    return QuantizedBlock.from_packed(pack.load(PACKED)).digest()


def packed_block(block: Block, pack: Checkpoint, io: JobIO) -> RunBlock:
    module = block.experts.local_name if block.experts else None
    names = [name for name in pack.keys if not name.startswith(f"{module}.")]
    parameters = {name: pack.read(name, device=io.device).float() for name in names}
    parameters |= io.init_gguf.fixed(block, (name.removesuffix(".weight") for name in names))
    has_experts = len(names) < len(pack.keys)
    read_experts = packed_experts(pack, module, io.device) if module and has_experts else None
    return partial(block.run, parameters=parameters, read_experts=read_experts)
