"""Logits for only those tokens that some positions are at all likely to predict.

A head may be ten times as large as a block, yet a few hundred positions put nearly all of their
probability on a few thousand tokens. One product with the whole head finds those. The softmax, the
gradient and a second model's logits then need no other rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gsqflow.device import block_precision, matmul_type
from gsqflow.models.block_model import BlockModel
from gsqflow.models.patching import with_parameters
from gsqflow.portions import COMMON_TOKENS, PROFILES

TOKENS_PER_POSITION = 32


def slices(hidden: Tensor) -> tuple[Tensor, ...]:
    """Split the last block's outputs into the `[positions, width]` that share their tokens."""
    return hidden.flatten(0, 1).split(PROFILES[hidden.device.type].head_positions)


@torch.no_grad()
def likely_tokens(model: BlockModel, hidden: Tensor) -> Tensor:
    """Return the tokens that come nearest to being the first choice at any position of a slice."""
    count = TOKENS_PER_POSITION * PROFILES[hidden.device.type].head_positions
    if (vocabulary := len(model.head_module.get_parameter("weight"))) <= count:
        return torch.arange(vocabulary, device=hidden.device)
    logits = logits_for(model, hidden)
    nearest = logits.sub_(logits.amax(1, keepdim=True)).amax(0)
    return nearest.argsort(descending=True, stable=True)[:count]


def logits_of(model: BlockModel, hidden: Tensor, tokens: Tensor) -> Tensor:
    """Return a slice's logits for these tokens, scaled or capped as the model does it."""
    rows = {name: whole[tokens] for name, whole in model.head_module.named_parameters()}
    with with_parameters(model.head_module, rows):
        return logits_for(model, hidden)


@torch.no_grad()
def common_tokens(model: BlockModel, hidden: Tensor) -> Tensor:
    """Return the tokens that are the most probable over all these last outputs."""
    with model.head():
        model.cast(model.head_module, matmul_type(model.device))
        totals = sum(logits_for(model, part).softmax(-1).float().sum(0) for part in slices(hidden))
    return torch.as_tensor(totals).argsort(descending=True, stable=True)[:COMMON_TOKENS]


@contextmanager
def narrow_head(model: BlockModel, tokens: Tensor) -> Iterator[None]:
    """Hold what the logits of these tokens need, and no other rows of the head."""
    with model.head():
        rows = {name: whole[tokens] for name, whole in model.head_module.named_parameters()}
    rows["weight"] = rows["weight"].to(matmul_type(model.device))
    with model.without_tables(), with_parameters(model.head_module, rows):
        yield


def logits_for(model: BlockModel, hidden: Tensor) -> Tensor:
    """Return a slice's logits for the rows that the head holds."""
    # A sequence for each position, since a slice may be longer than the model's context.
    with block_precision(hidden.device):
        return model.logits(hidden[:, None].float())[:, 0]
