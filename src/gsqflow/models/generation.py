"""Text that a model writes: for calibration without a data set, and to be judged by."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from gsqflow.device import free_bytes, matmul_type, portions
from gsqflow.models.adapter import BlockModel
from gsqflow.models.cpu_attention import quick_attention
from gsqflow.models.cpu_linear import FEW_ROWS
from gsqflow.models.tokenizer import end_tokens
from gsqflow.seeds import derive_seed

logger = logging.getLogger(__name__)

# All samples open alike, and calibrating on those openings ruins low-bit models.
DROPPED_TOKENS = 16
LOADING_BYTES = 6  # for each weight of the block that is being read: as stored, and in float32


class _PreallocatedLayer(DynamicLayer):
    """A key-value cache written in place. The stock one is copied whole for every token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        if not self._buffers:
            self.lazy_initialization(keys, values)
            dtype = torch.bfloat16 if torch.is_autocast_enabled(keys.device.type) else keys.dtype
            self._buffers = [
                new.new_empty(*new.shape[:2], self._capacity, new.shape[3], dtype=dtype)
                for new in (keys, values)
            ]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values


def resident_blocks(model: BlockModel, cache_bytes: int = 0) -> int:
    """Return how many blocks fit in memory beside the ends. That changes nothing but the speed."""
    # A CPU holds float32 weights, and also holds them repacked.
    each, layers = 8 if model.device.type == "cpu" else 2, len(model.blocks)
    ends = sum(math.prod(model.checkpoint.shape(key)) for key in model.end_keys())
    block = (model.checkpoint.weight_count() - ends) / layers
    room = free_bytes(model.device) - cache_bytes - each * ends - LOADING_BYTES * block
    return max(0, min(layers, int(room / (each * block))))


def fits_in_memory(model: BlockModel) -> bool:
    return resident_blocks(model) == len(model.blocks)


def generate_windows(
    model: BlockModel,
    start_token: int,
    samples: range,
    length: int,
    seed: int,
    report: Callable[[int, int], None],
) -> Iterator[np.ndarray]:
    """Yield one window per sample number: temperature 1, no top-k, straight through end tokens."""
    steps = DROPPED_TOKENS + length
    sample_bytes = steps * _cache_bytes_per_token(model)
    limit = min(FEW_ROWS, max(1, portions(model.device).cache // sample_bytes))
    batches = np.array_split(samples, math.ceil(len(samples) / limit))
    # Every token needs every block, so this is the one place that holds more than one.
    resident = resident_blocks(model, len(batches[0]) * sample_bytes)
    if left := len(model.blocks) - resident:
        logger.warning(
            "The model doesn't fit in memory, so %d of its blocks are read anew for every token. "
            "A text file as `source` would be far quicker.",
            left,
        )
    with model.runnable(resident, matmul_type(model.device)) as whole:
        for number, batch in enumerate(batches):
            streams = [np.random.default_rng(derive_seed(seed, int(sample))) for sample in batch]
            draws = torch.tensor(np.stack([stream.random(steps) for stream in streams]))
            columns = []
            for column in sample_tokens(whole, start_token, draws.to(model.device)):
                columns.append(column)
                report(number * steps + len(columns), len(batches) * steps)
            yield from torch.cat(columns[DROPPED_TOKENS:], dim=1).cpu().numpy()


@torch.no_grad()
def sample_tokens(model: Any, start_token: int, draws: Tensor) -> Iterator[Tensor]:
    """Yield the next token of every row, chosen by uniform `draws` of `[rows, steps]`."""
    advance = _decoder(model, draws.shape[1])
    tokens = torch.full((len(draws), 1), start_token, device=draws.device)
    for draw in draws.T:
        logits = advance(tokens)
        # On the host, because CUDA has no deterministic cumulative sum.
        cumulative = logits.float().softmax(-1).cpu().cumsum(-1)
        threshold = draw.cpu().float().unsqueeze(1) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, threshold).to(draws.device)
        yield tokens


@torch.no_grad()
def complete(model: Any, tokenizer: Any, prompt: list[int], limit: int, stop: str = "") -> str:
    """Return the likeliest text after `prompt`, up to an end token or a `stop` within it."""
    device = model.get_input_embeddings().weight.device
    advance, ends = _decoder(model, len(prompt) + limit), end_tokens(tokenizer)
    written: list[int] = []
    while len(written) < limit and not (stop and stop in tokenizer.decode(written).lstrip()):
        token = int(advance(torch.tensor([written[-1:] or prompt], device=device)).argmax())
        if token in ends:
            break
        written.append(token)
    return tokenizer.decode(written, skip_special_tokens=True)


def _decoder(model: Any, capacity: int) -> Callable[[Tensor], Tensor]:
    """Return a function from each row's further tokens to the logits that follow them."""
    cache = DynamicCache(config=model.config)
    cache.layers = [
        _PreallocatedLayer(capacity) if type(layer) is DynamicLayer else layer
        for layer in cache.layers
    ]
    # transformers renamed this argument within the versions that we support.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def advance(tokens: Tensor) -> Tensor:
        # No mask is passed, so a start token that doubles as padding is still attended to.
        with quick_attention(tokens):
            return model(input_ids=tokens, use_cache=True, **{name: cache}).logits[:, -1]

    return advance


def _cache_bytes_per_token(model: BlockModel) -> int:
    values = model.config.to_dict()  # some configs refuse attributes that vary by layer
    heads = values.get("num_attention_heads") or model.config.num_attention_heads
    head_width = values.get("head_dim") or model.width // heads
    width = (values.get("num_key_value_heads") or heads) * head_width
    return 2 * matmul_type(model.device).itemsize * len(model.blocks) * width
