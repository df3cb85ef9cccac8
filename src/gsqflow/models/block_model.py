"""Any transformers language model as embeddings, a chain of blocks and a head.

Nothing here knows a model family. What happens around the blocks is learnt by running the
model's own forward pass with the blocks stubbed out.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gsqflow.device import inference_type, passes, precision
from gsqflow.errors import GsqflowError
from gsqflow.models.block import Block, Reached, exempt_routers, find_linears, router_names
from gsqflow.models.experts.routed import Experts
from gsqflow.models.gpu_attention import fused_attention
from gsqflow.models.large_tables import holding_tables, is_large
from gsqflow.models.patching import forwarding
from gsqflow.models.reasoning import read_reasoning
from gsqflow.models.skeleton import Skeleton
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.models.states import Arguments, States, differing, input_name
from gsqflow.models.thoughts import embedded_as, latent_places, thinking_forward

COMPARED_ROWS = 4096


class BlockModel:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        trust_remote_code: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.folder, self.device, self.trust_remote_code = folder, device, trust_remote_code
        self._skeleton = Skeleton(folder, device, trust_remote_code, checkpoint=checkpoint)
        self.checkpoint = self._skeleton.checkpoint
        self.model, self.source_keys = self._skeleton.model, self._skeleton.source_keys
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.blocks = find_blocks(self.model, self.config.num_hidden_layers)
        self.width: int = self.model.get_input_embeddings().embedding_dim
        self.reasoning = read_reasoning(folder)
        self.latent_token = self.reasoning.latent_token if self.reasoning else None
        for block in self.blocks:
            exempt_routers(block, device)
        _reuse_last_position(self.model, getattr(self.config, "max_position_embeddings", None))

    @property
    def loading_seconds(self) -> float:
        return self._skeleton.loading_seconds

    def prefix(self, layer: int) -> str:
        return f"{self.blocks_name}.{layer}."

    def source_key(self, layer: int, name: str) -> str:
        """Return the checkpoint's key for a parameter of a block."""
        full_name = self.prefix(layer) + name
        if full_name not in self.source_keys:
            raise GsqflowError(
                f"The model's weight files lack {full_name}, or hold it split or fused, in which "
                "form it can't be exported."
            )
        return self.source_keys[full_name]

    def block_keys(self, layer: int) -> list[str]:
        return self._skeleton.loadable_keys(lambda name: name.startswith(self.prefix(layer)))

    def stored_dtype(self, layer: int, name: str) -> torch.dtype:
        return self.checkpoint.dtype(self.source_key(layer, name))

    def stored_norms(self, block: Block) -> dict[str, Tensor]:
        return {n: norm.to(self.stored_dtype(block.layer, n)) for n, norm in block.norms.items()}

    @property
    def weight_type(self) -> torch.dtype:
        return self.stored_dtype(0, f"{next(iter(find_linears(self.blocks[0])))}.weight")

    @property
    def head_module(self) -> nn.Module:
        return self.model.get_output_embeddings()

    @property
    def table_names(self) -> list[str]:
        """The parameter names of the embedding's matrix and of the head's."""
        names = {module: name for name, module in self.model.named_modules()}
        return [
            f"{names[table]}.weight"
            for table in (self.model.get_input_embeddings(), self.head_module)
        ]

    def table_key(self, name: str) -> str:
        """Return the checkpoint's key for one of `table_names`, or else for its tied twin."""
        stored = (table for table in (name, *self.table_names) if table in self.source_keys)
        return self.source_keys[next(stored)]

    @cached_property
    def is_tied(self) -> bool:
        """Whether the head shares the embedding's matrix.

        Whatever config.json says, transformers ties no two matrices that are stored unlike.
        """
        if self.table_names[1] not in self.model.all_tied_weights_keys:
            return False
        keys = [self.source_keys[name] for name in self.table_names if name in self.source_keys]
        if len(keys) == 1:
            return True
        rows = range(self.checkpoint.shape(keys[0])[0])
        parts = (rows[start : start + COMPARED_ROWS] for start in rows[::COMPARED_ROWS])
        return all(torch.equal(*(self.read_rows(key, part) for key in keys)) for part in parts)

    def end_keys(self) -> list[str]:
        """Return the checkpoint's keys for all of the language model but its blocks."""
        return self._skeleton.loadable_keys(self._is_end)

    def keys_besides(self, names: Collection[str]) -> list[str]:
        """Return the checkpoint's keys for all but these parameters and the routed experts."""
        return self._skeleton.loadable_keys(lambda name: name not in names)

    def read_rows(self, key: str, rows: range) -> Tensor:
        """Read some rows of a matrix in float32."""
        return self.checkpoint.read(key, rows, self.device).float()

    def experts(self, layer: int) -> Experts | None:
        prefix = self.prefix(layer)
        by_name = self._skeleton.experts
        in_layer = [experts for name, experts in by_name.items() if name.startswith(prefix)]
        if len(in_layer) > 1:
            raise GsqflowError(
                f"Layer {layer} has several sets of experts, which is not supported."
            )
        return next(iter(in_layer), None)

    @contextmanager
    def block(self, layer: int) -> Iterator[Block]:
        """Hold one block's weights in memory, other than its routed experts."""
        with self._block_weights(layer):
            arguments = cache(partial(self._arguments, layer))
            yield Block(layer, self.blocks[layer], arguments, self.experts(layer))

    @contextmanager
    def ends(self) -> Iterator[None]:
        """Hold all of the language model but its blocks in memory, as `embed` needs."""
        large = {
            table: self.table_key(name)
            for name, table in self._tables.items()
            if is_large(table, self.device) and table.get_parameter("weight").is_meta
        }
        with (
            holding_tables(large, self.checkpoint, self.device),
            self._skeleton.loaded(self._is_end),
        ):
            yield

    @contextmanager
    def without_tables(self) -> Iterator[None]:
        """Hold the ends with zeros, which take no memory, for any table that isn't held."""
        with self._skeleton.meta_as_zeros(self._tables), self.ends():
            yield

    def keeping_tied_table(self) -> AbstractContextManager[None]:
        """Hold a table that passes would read at both ends, unless it would take a GPU's memory."""
        return self.ends() if self.device.type == "cpu" and self.is_tied else nullcontext()

    @contextmanager
    def head(self) -> Iterator[None]:
        """Hold what `logits` needs: the ends, without any other tables of tokens."""
        # A tied head is filled from the embedding.
        usual = [self.head_module]
        usual += [self.model.get_input_embeddings()] if self.model.all_tied_weights_keys else []
        further = [name for name, table in self._tables.items() if table not in usual]
        with self._skeleton.meta_as_zeros(further), self.ends():
            yield

    @contextmanager
    def runnable(
        self, resident: int, dtype: torch.dtype | None = None, are_held: bool = False
    ) -> Iterator[Any]:
        """Yield the whole model. Blocks after the first `resident` are read anew for each call.

        `dtype` is that of its matmuls, by default `inference_type`. If the caller has seen to it
        that those blocks `are_held`, only their experts are read.
        """
        dtype = dtype or inference_type(self.device)

        def load_and_run(layer: int, *args: Any, **kwargs: Any) -> Any:
            block = self.blocks[layer]
            with self._block_weights(layer):
                return type(block).forward(block, *args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(self.ends())
            self.cast(self.model, dtype)
            for layer, block in enumerate(self.blocks):
                experts = self.experts(layer)
                if layer < resident:
                    stack.enter_context(self._block_weights(layer))
                    self.cast(block, dtype)
                    if experts:
                        stack.enter_context(experts.holding(range(experts.count)))
                    continue
                if not are_held:
                    stack.enter_context(forwarding(block, partial(load_and_run, layer)))
                if experts:
                    stack.enter_context(forwarding(experts.module, experts.sliced_forward))
            if self.latent_token is not None:
                thinking = thinking_forward(self.model, self.latent_token)
                stack.enter_context(forwarding(self.model, thinking))
            stack.enter_context(precision(self.device, dtype))
            stack.enter_context(fused_attention(self.device))
            yield self.model

    def cast(self, module: nn.Module, dtype: torch.dtype | None = None) -> None:
        """Cast the loaded matrices as autocast would, by default to `inference_type`."""
        routers = {block.get_submodule(n) for block in self.blocks for n in router_names(block)}
        dtype = dtype or inference_type(self.device)
        for child in module.modules():
            is_matrix = isinstance(child, nn.Linear | nn.Embedding) and child not in routers
            if is_matrix and not child.weight.is_meta and not self.keeps_type(child, dtype):
                child.weight.data = child.weight.data.to(dtype)

    def keeps_type(self, module: nn.Module, dtype: torch.dtype) -> bool:
        """Whether it is a large table, which is never widened as a whole."""
        if module not in self._tables.values() or not is_large(module, self.device):
            return False
        return module is not self.head_module or dtype == torch.float32

    def embed(self, tokens: Tensor) -> States:
        """Return the first block's input, with all else that blocks get from the tokens."""
        states = self._embedded(tokens := tokens.to(self.device))
        if self.latent_token is None:
            return states
        places = latent_places(tokens, self.latent_token)
        # A thought follows from all before it, so each pass settles one more in every row.
        for _ in range(int(places.sum(1).max())):
            self.advance(batches := [states], range(len(self.blocks)))
            thoughts = self.head_inputs(batches[0].hidden).roll(1, dims=1)
            with embedded_as(self.model, places, thoughts):
                states = self._embedded(tokens)
        return states

    def _embedded(self, tokens: Tensor) -> States:
        last = max((layer for layer, _ in self._token_arguments), default=0)
        calls = self._calls(last, tokens)
        side = {input_name(n, slot): calls[n][1][slot] for n, slot in self._token_arguments}
        return States(calls[0][0].float(), side)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for the last block's output."""
        tokens = torch.zeros(hidden.shape[:2], dtype=torch.long, device=self.device)
        output = (hidden, None) if self._returns_tuples else hidden
        with self._stubbed(lambda *_, **__: output):
            return self.model(input_ids=tokens, use_cache=False).logits

    def head_inputs(self, hidden: Tensor) -> Tensor:
        """Return what the head's matrix is applied to, for the last block's output."""
        recorded: list[Tensor] = []

        def record(inputs: Tensor) -> Tensor:
            recorded.append(inputs)
            raise Reached

        with forwarding(self.head_module, record), suppress(Reached):
            self.logits(hidden)
        return recorded[0]

    def embed_in_batches(self, tokens: Tensor) -> list[States]:
        with self.ends():
            batches = passes(range(len(tokens)), tokens.shape[1], self.device)
            return [self.embed(tokens[list(rows)]) for rows in batches]

    def advance(self, batches: list[States], layers: range) -> None:
        """Take the batches through these layers in place, loading one block at a time."""
        for layer in layers:
            with self.block(layer) as block:
                for number, outputs in enumerate(block.run(batches)):
                    batches[number] = batches[number].after(layer, outputs)

    def final_hidden(
        self, tokens: Tensor, depth: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return the last block's output, as if there were only `depth` blocks.

        `dtype` is that of the matmuls. bfloat16 alone adds about the KL of 8 bits.
        """
        batches = self.embed_in_batches(tokens)
        with precision(self.device, dtype):
            self.advance(batches, range(len(self.blocks))[:depth])
        return torch.cat([states.hidden for states in batches])

    def _is_end(self, name: str) -> bool:
        return name.startswith(self._text_parts) and not name.startswith(f"{self.blocks_name}.")

    def _block_weights(self, layer: int) -> AbstractContextManager[None]:
        return self._skeleton.loaded(lambda name: name.startswith(self.prefix(layer)))

    @cached_property
    def _text_parts(self) -> tuple[str, ...]:
        """The prefixes of what text passes through: everything, unless there are other towers."""
        if self.config is self.model.config:
            return ("",)
        parts = (self.model.get_decoder(), self.model.get_output_embeddings())
        return tuple(f"{name}." for name, part in self.model.named_modules() if part in parts)

    @cached_property
    def _tables(self) -> dict[str, nn.Module]:
        """The modules with a row for about every token, by the names of their weights."""
        tables, vocabulary = {}, self.config.vocab_size
        for name, module in self.model.named_modules():
            embeds = isinstance(module, nn.Embedding) and 2 * module.num_embeddings > vocabulary
            if self._is_end(f"{name}.") and (embeds or module is self.head_module):
                tables[f"{name}.weight"] = module
        return tables

    @cached_property
    def _token_arguments(self) -> list[tuple[int, int | str]]:
        """The blocks' arguments that depend on the tokens. Needs the ends in memory."""
        probes = torch.arange(self.config.vocab_size // 2, device=self.device)[-8:].view(2, 1, -1)
        first, second = (self._calls(len(self.blocks) - 1, tokens) for tokens in probes)
        return [
            (n, slot) for n in range(len(first)) for slot in differing(first[n][1], second[n][1])
        ]

    @cached_property
    def _returns_tuples(self) -> bool:
        """Whether the model expects a tuple from each block.

        Such code unpacks the output or takes its first item, so a batch of two loses a dimension.
        """
        seen: list[Tensor] = []

        def record(_layer: int, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
            seen.append(hidden_states)
            if len(seen) > 1:
                raise Reached
            return hidden_states

        with self._stubbed(record), suppress(Reached):
            self.model(
                input_ids=torch.zeros(2, 2, dtype=torch.long, device=self.device), use_cache=False
            )
        return seen[-1].ndim < seen[0].ndim

    def _arguments(self, layer: int, shape: torch.Size) -> Arguments:
        """Record this very layer's arguments: masks and rotary tables differ between layers."""
        with torch.no_grad(), self.without_tables():
            tokens = torch.zeros(shape, dtype=torch.long, device=self.device)
            _, arguments = self._calls(layer, tokens)[-1]
            return arguments

    def _calls(self, last: int, tokens: Tensor) -> list[tuple[Tensor, Arguments]]:
        """Return what the model passes to each block up to `last`, if blocks change nothing."""
        calls: list[tuple[Tensor, Arguments]] = []
        tuples = self._returns_tuples

        def record(layer: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if layer != len(calls):
                raise ValueError(f"block {layer} runs in the place of block {len(calls)}")
            calls.append((hidden_states, dict([*enumerate(args), *kwargs.items()])))
            if layer == last:
                raise Reached
            return (hidden_states, None) if tuples else hidden_states

        # With a live cache, replays would attend to the keys and values of earlier calls.
        with self._stubbed(record), suppress(Reached):
            self.model(input_ids=tokens, use_cache=False)
        return calls

    @contextmanager
    def _stubbed(self, forward: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, block in enumerate(self.blocks):
                stack.enter_context(forwarding(block, partial(forward, layer)))
            yield


def _reuse_last_position(model: Any, positions: int | None) -> None:
    """Have a learnt table of positions repeat its last row for positions beyond its end.

    Windows fit the table, but generating one takes a few tokens more, and `logits` may be given
    the tokens of many windows in one row.
    """
    for table in model.modules():
        is_embedding = type(table) is nn.Embedding and table is not model.get_input_embeddings()
        if is_embedding and table.num_embeddings == positions:
            table.register_forward_pre_hook(lambda t, args: args[0].clamp_max(t.num_embeddings - 1))


def find_blocks(model: Any, count: int) -> tuple[str, nn.ModuleList]:
    decoder_parts = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and module in decoder_parts:
            return name, module
    raise GsqflowError(f"{type(model).__name__} has no list of {count} blocks.")
