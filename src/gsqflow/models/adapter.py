"""Any transformers language model as embeddings, a chain of blocks and a head.

Nothing here knows a model family. What happens around the blocks is learnt by running the
model's own forward pass with the blocks stubbed out.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsqflow.device import passes
from gsqflow.errors import GsqflowError
from gsqflow.models.block import Arguments, Block, Reached
from gsqflow.models.skeleton import Skeleton


class BlockModel:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self._skeleton = Skeleton(folder, device)
        self.checkpoint = self._skeleton.checkpoint
        self.model = self._skeleton.model
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.blocks = _find_blocks(self.model, self.config.num_hidden_layers)
        self.width: int = self.model.get_input_embeddings().embedding_dim

    @property
    def loading_seconds(self) -> float:
        return self._skeleton.loading_seconds

    def source_key(self, layer: int, name: str) -> str:
        """Return the checkpoint's key for a parameter of a block."""
        full_name = f"{self.blocks_name}.{layer}.{name}"
        if full_name not in self._skeleton.source_keys:
            raise GsqflowError(
                f"{full_name} is split or fused as it loads, so it can't be exported."
            )
        return self._skeleton.source_keys[full_name]

    def stored_dtype(self, layer: int, name: str) -> torch.dtype:
        return self.checkpoint.dtype(self.source_key(layer, name))

    @contextmanager
    def block(self, layer: int) -> Iterator[Block]:
        """Hold one block's weights in memory."""
        with self._block_weights(layer):
            yield Block(self.blocks[layer], cache(partial(self._arguments, layer)))

    def ends(self) -> AbstractContextManager[None]:
        """Hold everything but the blocks in memory, as `embed` and `logits` need."""
        return self._skeleton.loaded(self._is_outside_blocks)

    @contextmanager
    def runnable(self, resident: bool) -> Iterator[Any]:
        """Yield the whole model. Unless `resident`, each block is read anew for each call."""

        def load_and_run(layer: int, *args: Any, **kwargs: Any) -> Any:
            block = self.blocks[layer]
            with self._block_weights(layer):
                return type(block).forward(block, *args, **kwargs)

        if resident:
            with self._skeleton.loaded(lambda _: True):
                yield self.model
        else:
            with self.ends(), self._stubbed(load_and_run):
                yield self.model

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the first block's input."""
        return self._run_until(0, input_ids=tokens.to(self.device))[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for the last block's output."""
        tokens = torch.zeros(hidden.shape[:2], dtype=torch.long, device=self.device)
        with self._stubbed(lambda *_, **__: hidden):
            return self.model(input_ids=tokens, use_cache=False).logits

    def final_hidden(self, tokens: Tensor) -> Tensor:
        """Return the last block's output, loading one block at a time."""
        with self.ends():
            hidden = self.embed(tokens)
        for layer in range(len(self.blocks)):
            with self.block(layer) as block:
                for rows in passes(range(len(tokens)), tokens.shape[1], self.device):
                    hidden[list(rows)] = block(hidden[list(rows)])
        return hidden

    def _is_outside_blocks(self, name: str) -> bool:
        return not name.startswith(f"{self.blocks_name}.")

    def _block_weights(self, layer: int) -> AbstractContextManager[None]:
        return self._skeleton.loaded(lambda name: name.startswith(f"{self.blocks_name}.{layer}."))

    def _arguments(self, layer: int, shape: torch.Size) -> Arguments:
        """Record this very layer's arguments: masks and rotary tables differ between layers."""
        tables = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        large = tuple(f"{name}." for name, part in self.model.named_modules() if part in tables)
        with (
            torch.no_grad(),
            self._skeleton.loaded(
                lambda name: self._is_outside_blocks(name) and not name.startswith(large)
            ),
        ):
            return self._run_until(layer, inputs_embeds=torch.zeros(shape, device=self.device))[1]

    def _run_until(self, last: int, **inputs: Tensor) -> tuple[Tensor, Arguments]:
        calls: list[tuple[Tensor, Arguments]] = []

        def record(layer: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if layer < last:
                return hidden_states
            calls.append((hidden_states, (args, kwargs)))
            raise Reached

        # With a live cache, replays would attend to the keys and values of earlier calls.
        with self._stubbed(record), suppress(Reached):
            self.model(**inputs, use_cache=False)
        return calls[0]

    @contextmanager
    def _stubbed(self, forward: Callable[..., Any]) -> Iterator[None]:
        for layer, block in enumerate(self.blocks):
            block.forward = partial(forward, layer)
        try:
            yield
        finally:
            for block in self.blocks:
                del block.forward


def _find_blocks(model: Any, count: int) -> tuple[str, nn.ModuleList]:
    decoder_parts = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and module in decoder_parts:
            return name, module
    raise GsqflowError(f"{type(model).__name__} has no list of {count} blocks.")
