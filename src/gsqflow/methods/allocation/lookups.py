"""The probe's gradient by the rows that a model looks up in its tables.

It differs from that by the first block's inputs: Gemma and Granite multiply their embeddings, and
Gemma 4 has a second table, which reaches every block.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from gsqflow.models.block_model import BlockModel
from gsqflow.models.large_tables import looking_up, rows_of
from gsqflow.models.states import States


def lookup_gradients(
    model: BlockModel, parameters: Mapping[str, str], tokens: Tensor, gradients: Sequence[States]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name of one of the tables in `parameters`, some tokens, and their rows' gradient.

    `gradients` are by the first block's inputs, for consecutive batches of `tokens`.
    """
    if model.latent_token is not None:  # whose thoughts would take a pass through the model each
        tokens = tokens.masked_fill(tokens == model.latent_token, 0)
    batches = tokens.split([len(gradient.hidden) for gradient in gradients])
    calls: list[tuple[str, Tensor, Tensor]] = []  # the table, the tokens, and their rows

    def noted_rows(name: str, embedding: nn.Module, looked_up: Tensor) -> Tensor:
        calls.append((name, looked_up, rows := rows_of(embedding, looked_up).requires_grad_()))
        return rows

    with model.ends(), ExitStack() as stack:
        for name, path in parameters.items():
            embedding = model.model.get_submodule(path.removesuffix(".weight"))
            stack.enter_context(looking_up(embedding, partial(noted_rows, name, embedding)))
        for batch, gradient in zip(batches, gradients, strict=True):
            calls.clear()
            states = model.embed(batch)
            pairs = [(states.hidden, gradient.hidden)]
            pairs += [(states.side[name], side) for name, side in gradient.side.items()]
            outputs, upstream = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            leaves = [rows for _, _, rows in calls]
            by_rows = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
            for (name, looked_up, rows), by_row in zip(calls, by_rows, strict=True):
                # A padding token's zeros take no error, though a norm makes their gradient huge.
                if by_row is not None:
                    yield name, looked_up, by_row * rows.any(-1, keepdim=True)
