"""The mean square of each input of each matrix, from one pass over a few windows."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from gsqflow.device import block_precision
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routed import Experts
from gsqflow.models.experts.routing import DOWN, Dispatch
from gsqflow.models.states import States

LONGEST = 4  # times the median token, or an attention sink would drown out all the others

Place = tuple[str, int | None]  # a matrix: its key, and its expert if that holds a stack


@torch.no_grad()
def input_squares(model: BlockModel, windows: Tensor) -> dict[Place, Tensor]:
    """Return each matrix's summed squares of its inputs. Only their proportions mean anything."""
    squares: dict[Place, Tensor] = defaultdict(lambda: torch.zeros(()))

    def record(key: str, _linear: nn.Module, args: tuple[Tensor, ...]) -> None:
        squares[key, None] = squares[key, None] + _squares(args[0]).sum(0).cpu()

    batches = model.embed_in_batches(windows)
    for layer in range(len(model.blocks)):
        with model.block(layer) as block, block_precision(model.device), ExitStack() as hooks:
            if block.experts:
                squares |= _of_experts(block, block.experts, batches)
            for name, linear in block.linears.items():
                hook = partial(record, model.source_key(layer, f"{name}.weight"))
                hooks.enter_context(linear.register_forward_pre_hook(hook))
            for number, outputs in enumerate(block.run(batches)):
                batches[number] = batches[number].after(layer, outputs)
    return dict(squares)


def _of_experts(block: Block, experts: Experts, batches: Iterable[States]) -> dict[Place, Tensor]:
    routings = [block.routing(states) for states in batches]
    inputs = sum(_squares(routing.inputs).sum(0) for routing in routings)
    inner = torch.zeros(experts.count, experts.shapes[DOWN][2], device=routings[0].inputs.device)
    for numbers in experts.slices:
        stacks, function = experts.read(numbers), experts.function(numbers)
        for routing in routings:
            dispatch = Dispatch.of(routing.chosen, routing.gates, numbers)
            if len(dispatch.tokens):
                read, _ = function.stack_inputs(routing.inputs[dispatch.tokens], dispatch, stacks)
                inner.index_add_(0, numbers.start + dispatch.owners, _squares(read[DOWN]))
    by_expert, shared = inner.cpu(), torch.as_tensor(inputs).cpu()
    squares: dict[Place, Tensor] = {}
    for (expert, name), key in experts.linear_keys.items():
        squares[key, None] = by_expert[expert] if name == DOWN else shared
    for name, key in experts.stack_keys.items():
        for expert in range(experts.count):
            squares[key, expert] = by_expert[expert] if name == DOWN else shared
    return squares


def _squares(inputs: Tensor) -> Tensor:
    """Return `[tokens, width]`, with the longest tokens shortened."""
    squares = inputs.flatten(0, -2).float().square()
    lengths = squares.sum(1, keepdim=True)
    return squares * (LONGEST**2 * lengths.median() / lengths).nan_to_num(1).clamp_max(1)
