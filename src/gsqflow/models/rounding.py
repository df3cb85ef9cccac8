"""Measuring how far bfloat16 moves a model's predictions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gsqflow.device import precision
from gsqflow.models.block_model import BlockModel
from gsqflow.models.cpu_attention import BAND
from gsqflow.models.cpu_linear import linear

TOKENS = BAND  # the fewest whose attention a CPU computes as it does a window's
ROUNDED_AT_ONCE = 1 << 20  # weights


@torch.no_grad()
def bfloat16_kl(model: BlockModel) -> float:
    """Return the KL that bfloat16 causes in the matmuls and in the stored activations.

    Huge attention scores or logits make it large. The model must be on the CPU.
    """
    length = min(TOKENS, getattr(model.config, "max_position_embeddings", None) or TOKENS)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, length), generator=generator)
    (exact,) = (rounded,) = model.embed_in_batches(tokens)
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            exact = exact.after(layer, next(block.run([exact])))
            with _emulated_bfloat16():
                rounded = rounded.after(layer, next(block.run([rounded])))
        rounded = replace(rounded, hidden=rounded.hidden.bfloat16().float())
    with model.head():
        expected = model.logits(exact.hidden)
        with _emulated_bfloat16():
            actual = model.logits(rounded.hidden)
    return median_kl(expected, actual)


def median_kl(expected_logits: Tensor, logits: Tensor) -> float:
    """Take the median, since rounding can tip a router's choice at a single position."""
    kls = []
    for rows in zip(expected_logits.flatten(0, -2), logits.flatten(0, -2), strict=True):
        expected, actual = (row.float().log_softmax(-1) for row in rows)
        kls.append((expected.exp() * (expected - actual)).sum())
    return float(torch.stack(kls).median())


@contextmanager
def _emulated_bfloat16() -> Iterator[None]:
    """Round as bfloat16 does, at full speed even on a processor that lacks the type."""
    with precision(torch.device("cpu"), torch.bfloat16), _LinearsInFloat32():
        yield


class _LinearsInFloat32(TorchFunctionMode):
    """A matmul in bfloat16 rounds its operands and its result, and adds up in float32."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is not torch.nn.functional.linear or not torch.is_autocast_enabled("cpu"):
            return function(*args, **options)
        with torch.autocast("cpu", enabled=False):
            return _rounded_linear(*args, **options)


def _rounded_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Round some rows of the weight at a time, since a head is large."""
    inputs = inputs.bfloat16().float()
    parts = weight.split(max(1, ROUNDED_AT_ONCE // weight.shape[1]))
    outputs = torch.cat([linear(inputs, part.bfloat16().float(), None) for part in parts], -1)
    return (outputs if bias is None else outputs + bias.bfloat16()).bfloat16()
