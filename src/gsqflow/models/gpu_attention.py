"""Attention in float32 on a GPU, without a matrix of all scores.

The one fused kernel for that type wants a head of keys for each head of queries. Given fewer,
torch silently takes plain matmuls, whose scores take gigabytes in a long window.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def fused_attention(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which attention keeps to the fused kernels."""
    applies = device.type == "cuda" and not torch.is_autocast_enabled("cuda")
    return _RepeatedHeads() if applies else nullcontext()


class _RepeatedHeads(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if len(args) >= 3 and options.pop("enable_gqa", False):
            queries, keys, values, *rest = args
            repeats = queries.shape[1] // keys.shape[1]
            args = queries, *(each.repeat_interleave(repeats, 1) for each in (keys, values)), *rest
        return function(*args, **options)
