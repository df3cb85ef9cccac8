"""Storing GPTQ's results, whichever job has found them."""

from collections.abc import Mapping

from torch import Tensor

from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.solver import GptqResult
from gsqflow.models.block import Block, Parameters
from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.result_files import UNROUNDED, WEIGHTS
from gsqflow.stage_io.io import JobIO


def save_solutions(
    io: JobIO, model: BlockModel, block: Block, results: Mapping[str, GptqResult], gains: Parameters
) -> QuantizedBlock[QuantizedWeight]:
    """Save the weights, with some norms' new `gains`, and their unrounded values."""
    norms = {} if io.init_gguf.file else model.stored_norms(block) | gains  # a file keeps its own
    weights = QuantizedBlock({name: result.weight for name, result in results.items()}, norms)
    unrounded: dict[str, Tensor] = {}
    for name, result in results.items():
        unrounded |= result.unrounded_tensors(name)
    io.save(WEIGHTS, weights.tensors())
    io.save(UNROUNDED, unrounded)
    return weights
