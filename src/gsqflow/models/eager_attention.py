"""Attention that no fused kernel computes, as gpt-oss's, for a few queries at a time.

transformers would hold the scores of all queries, which take gigabytes in a long window.
"""

import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SCORES_AT_ONCE = 1 << 25
FUNCTION = "eager_attention_forward"  # which each family's module has for itself


def bound_eager_attention(model: nn.Module) -> None:
    """Wrap that function for good. No model's result changes by it."""
    for name in {type(module).__module__ for module in model.modules()}:
        attend = getattr(sys.modules.get(name), FUNCTION, None)
        if attend and not isinstance(attend, partial):
            setattr(sys.modules[name], FUNCTION, partial(_in_parts, attend))


def _in_parts(
    attend: Callable[..., tuple[Tensor, Any]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    windows, heads, length, _ = query.shape
    size = max(1, SCORES_AT_ONCE // (windows * heads * key.shape[2]))
    # Any further tensor, such as a bias by position, might have a row for each query too.
    is_plain = not any(isinstance(x, Tensor) and x.ndim > 2 for x in (*args, *kwargs.values()))
    if size >= length or not is_plain:
        return attend(module, query, key, value, attention_mask, *args, **kwargs)

    # By the backward pass, the module may have other parameters.
    now = copy(module)
    now._parameters = dict(module._parameters)

    def outputs(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return attend(now, queries, keys, values, mask, *args, **kwargs)[0]

    run = partial(checkpoint, outputs, use_reentrant=False, preserve_rng_state=False)
    masks = None if attention_mask is None else attention_mask.expand(-1, -1, length, -1)
    parts = []
    for rows in (slice(start, start + size) for start in range(0, length, size)):
        arguments = query[:, :, rows], key, value, None if masks is None else masks[:, :, rows]
        parts.append((run if torch.is_grad_enabled() else outputs)(*arguments))
    return torch.cat(parts, 1), None
