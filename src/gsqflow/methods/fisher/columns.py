"""Choosing each block's column scales, and proving on text that they leave it the same function.

A norm's gains can undo the scales of the linears that read it. So can the rows of a linear whose
outputs reach another one channel by channel. The proof rules out all that only seems so.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.column_scales import ColumnScales, by_mean, expected_squares
from gsqflow.models.states import States

# A column's scale is `(x·w)^COST_POWER / w^WEIGHT_POWER`, for its input's size x and its own, w.
COST_POWER, WEIGHT_POWER = 0.2, 0.7
LARGEST_SCALE = 8.0
# The linears that may feed each of these, within the same module. Of a fused one, `up` comes last.
FEEDERS = {
    "down_proj": ("up_proj", "gate_up_proj"),
    "output_linear": ("input_linear",),
    "o_proj": ("v_proj",),
}
PROVED_TOKENS = 16
TOLERANCE = 1e-3  # of what the block adds to a token
NOISE = 1e-6  # of float32, in an attention sink that is far larger than anything added to it


@torch.no_grad()
def column_scales(
    model: BlockModel, tokens: Tensor, input_squares: Callable[[int], Mapping[str, Tensor]]
) -> Iterator[list[ColumnScales]]:
    """Yield each layer's parts. `input_squares` gives its Hessians' diagonals, by first reader."""
    (states,) = model.embed_in_batches(tokens[:1, :PROVED_TOKENS])
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            # Routed experts stay silent, which is why no norm beside them is among `block.norms`.
            outputs = block(states)
            parts = list(_candidates(model, block, states, input_squares(layer)))
            holds = partial(_is_same_function, block, states, outputs)
            yield parts if holds(ColumnScales.joined(parts)) else list(filter(holds, parts))
        states = states.after(layer, outputs)


def _candidates(
    model: BlockModel, block: Block, example: States, squares: Mapping[str, Tensor]
) -> Iterator[ColumnScales]:
    normed: dict[Tensor, str] = {}  # each norm's output, with the name of its gains
    with ExitStack() as hooks:
        for name in block.norms:
            norm = block.module.get_submodule(name.removesuffix(".weight"))
            note = partial(lambda name, *call: normed.update({call[-1]: name}), name)
            hooks.enter_context(norm.register_forward_hook(note))
        inputs = block.trace(example)[1]
    for readers, values in inputs.items():
        if readers[0] not in squares:
            continue
        weights = [block.weights[name] for name in readers]
        scales = _evening_scales(weights, squares[readers[0]].to(values.device))
        if values in normed:
            dtype = model.stored_dtype(block.layer, normed[values])
            yield _behind_norm(block, normed[values], dtype, readers, scales)
        elif len(readers) == 1:
            yield from _behind_linear(block, readers[0], scales, model.config.num_attention_heads)


def _evening_scales(weights: list[Tensor], input_squares: Tensor) -> Tensor:
    """Return the factors that even out the columns, and favor those with large inputs."""
    # Over rows of one size, since each row has its own scales.
    squares = torch.stack([nn.functional.normalize(w, dim=1).square_().sum(0) for w in weights])
    columns = by_mean(squares.sum(0)).clamp_min(LARGEST_SCALE**-4).sqrt()
    inputs = expected_squares(input_squares).sqrt()
    logs = COST_POWER * (inputs * columns).log() - WEIGHT_POWER * columns.log()
    return (logs - logs.mean()).exp().clamp(1 / LARGEST_SCALE, LARGEST_SCALE)


def _behind_norm(
    block: Block, name: str, dtype: torch.dtype, readers: tuple[str, ...], scales: Tensor
) -> ColumnScales:
    """The scales follow the new gains once those are rounded to the type they are stored in."""
    norm, gains = block.module.get_submodule(name.removesuffix(".weight")), block.norms[name]
    ones = torch.ones_like(gains).view(1, 1, -1)
    # Some norms multiply by one plus their gains.
    offset = functional_call(norm, {"weight": torch.zeros_like(gains)}, (ones,)).mean().round()
    stored = ((gains + offset) / scales - offset).to(dtype)
    fitted = ((gains + offset) / (stored.float() + offset)).nan_to_num(1)
    return ColumnScales(dict.fromkeys(readers, fitted), gains={name: stored})


def _behind_linear(block: Block, reader: str, scales: Tensor, heads: int) -> Iterator[ColumnScales]:
    module, dot, name = reader.rpartition(".")
    for feeder in (module + dot + each for each in FEEDERS.get(name, ())):
        if feeder not in block.linears:
            continue
        count, width = block.linears[feeder].out_features, len(scales)
        if count >= width:
            rows = nn.functional.pad(1 / scales, (count - width, 0), value=1)
            yield ColumnScales({reader: scales}, {feeder: rows})
        elif width % heads == 0 and width % count == 0 and count % (width // heads) == 0:
            # The heads that share their values must share their scales.
            by_head = scales.view(-1, width // count, width // heads)
            shared = by_head.log().mean(1, keepdim=True).exp()
            columns = shared.expand_as(by_head).flatten()
            yield ColumnScales({reader: columns}, {feeder: 1 / shared.flatten()})


def _is_same_function(block: Block, inputs: States, expected: States, scales: ColumnScales) -> bool:
    with ExitStack() as hooks:
        # These stand for the scaled matrices, of which a copy would double the block's memory.
        for name, factors in scales.columns.items():
            before = partial(lambda by, _, args: (args[0] * by,), factors)
            hooks.enter_context(block.linears[name].register_forward_pre_hook(before))
        for name, factors in scales.rows.items():
            after = partial(_with_scaled_rows, factors)
            hooks.enter_context(block.linears[name].register_forward_hook(after))
        actual = block(inputs, {name: gains.float() for name, gains in scales.gains.items()})
    added, whole = (expected.hidden - inputs.hidden).norm(dim=-1), expected.hidden.norm(dim=-1)
    is_close = (actual.hidden - expected.hidden).norm(dim=-1) <= TOLERANCE * added + NOISE * whole
    # Later blocks may be given more than the hidden states, such as this one's keys and values.
    sides = ((actual.side[name].float(), side.float()) for name, side in expected.side.items())
    return bool(is_close.all()) and all((a - b).norm() <= TOLERANCE * b.norm() for a, b in sides)


def _with_scaled_rows(factors: Tensor, linear: nn.Linear, _: object, outputs: Tensor) -> Tensor:
    """A bias stays as it is, since no export holds a new one."""
    bias = 0 if linear.bias is None else linear.bias
    return (outputs - bias) * factors + bias
