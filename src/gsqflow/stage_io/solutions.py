"""Storing GPTQ's results, whichever job has found them."""

from collections.abc import Mapping

from torch import Tensor

from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.solver import GptqResult
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.result_files import UNROUNDED, WEIGHTS
from gsqflow.stage_io.io import JobIO


def save_solutions(
    io: JobIO, model: BlockModel, block: Block, results: Mapping[str, GptqResult]
) -> QuantizedBlock[QuantizedWeight]:
    """Save the weights and their unrounded values, and return the former."""
    norms = {} if io.init_gguf.file else model.stored_norms(block)  # a file keeps its own
    weights = QuantizedBlock({name: result.weight for name, result in results.items()}, norms)
    unrounded: dict[str, Tensor] = {}
    for name, result in results.items():
        unrounded |= result.unrounded_tensors(name)
    io.save(WEIGHTS, weights.tensors())
    io.save(UNROUNDED, unrounded)
    return weights
