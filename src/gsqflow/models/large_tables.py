"""Keeping the matrices that have a row for each token from filling a GPU.

In float32, one of them may take ten gigabytes. So an embedding stays on the host, which looks its
rows up, and a head is held in 16 bits and widened a few rows at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from gsqflow import portions
from gsqflow.models.patching import forwarding, with_parameters
from gsqflow.models.sources.checkpoint import CPU, Checkpoint

WEIGHTS_AT_ONCE = 1 << 25
MATRIX = "held_matrix"  # the attribute of an embedding whose `weight` is only a stand-in


def is_large(table: nn.Module, device: torch.device) -> bool:
    return device.type == "cuda" and table.get_parameter("weight").numel() > portions.LARGE_TABLE


@contextmanager
def holding_tables(
    keys: Mapping[nn.Module, str], checkpoint: Checkpoint, device: torch.device
) -> Iterator[None]:
    """Have these embeddings and heads work from the checkpoint's matrices of these keys."""
    matrices: dict[str, Tensor] = {}  # a tied embedding is looked up in the head
    with ExitStack() as stack:
        for module in sorted(keys, key=lambda module: isinstance(module, nn.Embedding)):
            key, is_head = keys[module], isinstance(module, nn.Linear)
            if key not in matrices:
                matrices[key] = _read(checkpoint, key, device if is_head else CPU)
            weight = matrices[key]
            if isinstance(module, nn.Linear):
                stack.enter_context(forwarding(module, partial(_times_head, module)))
            else:
                stack.enter_context(patch.object(module, MATRIX, weight, create=True))
                stack.enter_context(looking_up(module, partial(rows_of, module)))
                weight = torch.zeros((), device=device).expand(weight.shape)
            stack.enter_context(with_parameters(module, {"weight": weight}))
        yield


@contextmanager
def looking_up(embedding: nn.Module, read: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Have an embedding take its rows from a function of the flat tokens, and still scale them."""

    def forward(tokens: Tensor) -> Tensor:
        rows = read(tokens.flatten())
        places = torch.arange(len(rows), device=rows.device).view(tokens.shape)
        # Not as a new parameter, since the rows may need a gradient.
        with (
            patch.dict(embedding._parameters, weight=rows),
            patch.object(embedding, "padding_idx", None),
        ):
            return type(embedding).forward(embedding, places)

    with forwarding(embedding, forward):
        yield


def _read(checkpoint: Checkpoint, key: str, place: torch.device) -> Tensor:
    count, width = checkpoint.shape(key)
    dtype = checkpoint.read(key, range(1)).dtype  # float32, if the matrix is quantized
    if place != CPU and dtype == torch.float32:
        dtype = torch.bfloat16
    matrix, size = torch.empty(count, width, dtype=dtype, device=place), WEIGHTS_AT_ONCE // width
    for start in range(0, count, size):
        rows = range(start, min(start + size, count))
        matrix[start : rows.stop] = checkpoint.read(key, rows, place)
    return matrix


def rows_of(embedding: nn.Module, tokens: Tensor) -> Tensor:
    """Return some rows of an embedding that is held, wherever it lies."""
    matrix: Tensor = getattr(embedding, MATRIX, embedding.get_parameter("weight"))
    return matrix[tokens.to(matrix.device)].to(tokens.device).float()


def _times_head(head: nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled(inputs.device.type):
        return nn.functional.linear(inputs, head.weight, head.bias)
    parts = head.weight.split(WEIGHTS_AT_ONCE // head.in_features)
    logits = torch.cat([nn.functional.linear(inputs, rows.to(inputs.dtype)) for rows in parts], -1)
    return logits if head.bias is None else logits + head.bias
