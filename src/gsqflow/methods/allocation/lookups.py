"""The probe's gradient by the rows that a model looks up in its tables.

It differs from that by the first block's inputs: Gemma and Granite multiply their embeddings, and
Gemma 4 has a second table, which reaches every block.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gsqflow.models.block_model import BlockModel
from gsqflow.models.states import States


class _Lookups(TorchFunctionMode):
    """Notes the rows that are looked up in some matrices, and makes them differentiable."""

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {matrix: name for name, matrix in tables.items()}
        self.calls: list[tuple[str, Tensor, Tensor]] = []  # the table, the tokens, and their rows

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.nn.functional.embedding or args[1] not in self._names:
            return result
        self.calls.append((self._names[args[1]], args[0], result.requires_grad_()))
        return result.clone()  # which the model may change in place


def lookup_gradients(
    model: BlockModel, parameters: Mapping[str, str], tokens: Tensor, gradients: Sequence[States]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name of one of the tables in `parameters`, some tokens, and their rows' gradient.

    `gradients` are by the first block's inputs, for consecutive batches of `tokens`.
    """
    if model.latent_token is not None:  # whose thoughts would take a pass through the model each
        tokens = tokens.masked_fill(tokens == model.latent_token, 0)
    batches = tokens.split([len(gradient.hidden) for gradient in gradients])
    with model.ends():
        tables = {name: model.model.get_parameter(path) for name, path in parameters.items()}
        for batch, gradient in zip(batches, gradients, strict=True):
            with _Lookups(tables) as lookups:
                states = model.embed(batch)
            pairs = [(states.hidden, gradient.hidden)]
            pairs += [(states.side[name], side) for name, side in gradient.side.items()]
            outputs, upstream = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            leaves = [rows for _, _, rows in lookups.calls]
            by_rows = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
            for (name, looked_up, rows), by_row in zip(lookups.calls, by_rows, strict=True):
                # A padding token's zeros take no error, though a norm makes their gradient huge.
                if by_row is not None:
                    yield name, looked_up, by_row * rows.any(-1, keepdim=True)
