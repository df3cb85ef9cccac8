"""Text that a model writes: for calibration without a data set, and to be judged by."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from gsqflow import machine
from gsqflow.device import free_bytes, gpu_memory, matmul_type, portions
from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.models.building import cache_argument
from gsqflow.models.cpu_attention import quick_attention
from gsqflow.models.cpu_linear import FEW_ROWS
from gsqflow.models.packed_linears import packed_linears
from gsqflow.models.rounded_blocks import rounded_blocks
from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.portions import writes_rounded
from gsqflow.seeds import derive_seed

# All samples open alike, and calibrating on those openings ruins low-bit models.
DROPPED_TOKENS = 16
ACTIVE_FRACTION = 0.85  # once no more rows than this are writing, the others leave the cache
LEAST_SHARED = 16  # tokens at the start of all prompts that are worth reading only once
LOADING_BYTES = 6  # for each weight of the block that is being read: as stored, and in float32
TOKENS_PER_RANGE = 256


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

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Copy only what has been written, and into the same memory unless rows are added."""
        if not self._buffers:
            return
        count, length = len(beam_idx), self.get_seq_length()
        for number, buffer in enumerate(self._buffers):
            kept = buffer[:, :, :length].index_select(0, beam_idx.to(buffer.device))
            room = buffer if count <= len(buffer) else buffer.new_empty(count, *buffer.shape[1:])
            room[:count, :, :length] = kept
            self._buffers[number] = room[:count]
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def resident_blocks(model: BlockModel, cache_bytes: int = 0) -> int:
    """Return how many blocks fit in memory beside the ends. That changes nothing but the speed."""
    # A CPU holds float32 weights, and also holds them repacked.
    weight_bytes, layers = 8 if model.device.type == "cpu" else 2, len(model.blocks)
    ends = sum(math.prod(model.checkpoint.shape(key)) for key in model.end_keys())
    block = (model.checkpoint.weight_count() - ends) / layers
    room = free_bytes(model.device) - cache_bytes - weight_bytes * ends - LOADING_BYTES * block
    return max(0, min(layers, int(room / (weight_bytes * block))))


def fits_in_memory(model: BlockModel) -> bool:
    return resident_blocks(model) == len(model.blocks)


def most_rows(model: BlockModel, steps: int) -> int:
    """Return how many texts of so many tokens are written at once."""
    fitting = portions(model.device).cache // (steps * _cache_bytes_per_token(model))
    return min(FEW_ROWS, max(1, fitting))


@contextmanager
def ready_to_write(model: BlockModel, rows: int, steps: int) -> Iterator[Any]:
    """Yield the whole model. Every token needs every block, so as many as fit stay in memory."""
    cache_bytes, dtype = rows * steps * _cache_bytes_per_token(model), matmul_type(model.device)
    if model.device.type == "cuda" and writes_rounded(
        model.checkpoint.weight_count(), gpu_memory(model.device), machine.host_memory()
    ):
        logger.info("The model doesn't fit the GPU, so a 4-bit copy of it writes the text.")
        reserve = cache_bytes + portions(model.device).round
        with (
            model.ends(),
            rounded_blocks(model, dtype, reserve),
            model.runnable(0, dtype, are_held=True) as whole,
        ):
            yield whole
        return
    resident = resident_blocks(model, cache_bytes)
    if left := len(model.blocks) - resident:
        logger.warning(
            "The model doesn't fit in memory, so %d of its blocks are read anew for every token. "
            "A text file as `source` would be far quicker.",
            left,
        )
    linears = [linear for block in model.blocks for linear in find_linears(block).values()]
    with (
        model.runnable(resident, dtype) as whole,
        packed_linears([*linears, model.head_module]),
    ):
        yield whole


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
    batches = np.array_split(samples, math.ceil(len(samples) / most_rows(model, steps)))
    with ready_to_write(model, len(batches[0]), steps) as whole:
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
    advance = _Decoder(model, draws.shape[1])
    tokens = torch.full((len(draws), 1), start_token, device=draws.device)
    for draw in draws.T:
        tokens = _sample(advance(tokens), draw).to(draws.device)
        yield tokens


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    """Invert the distribution in two steps, to a range of tokens and to one within that.

    The cumulative sums are then short. They run on the host, since CUDA's aren't deterministic.
    """
    padded = pad(logits, (0, -logits.shape[1] % TOKENS_PER_RANGE), value=-math.inf)
    ranges = padded.softmax(-1, dtype=torch.float32).unflatten(1, (-1, TOKENS_PER_RANGE))
    if (totals := ranges.sum(-1).cpu()).isnan().any():
        raise GsqflowError(
            "The model can't write text, since its logits aren't finite. Check its weights."
        )
    chosen, fractions = _invert(totals, draws.cpu().unsqueeze(1))
    rows = torch.arange(len(ranges), device=ranges.device)
    within, _ = _invert(ranges[rows, chosen[:, 0].to(ranges.device)].cpu(), fractions)
    return chosen * TOKENS_PER_RANGE + within


def _invert(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the item on which each row's uniform draw falls, and how far into that item."""
    ends = weights.double().cumsum(-1)
    wanted = draws * ends[:, -1:]
    items = torch.searchsorted(ends, wanted)
    fractions = 1 - (ends.gather(1, items) - wanted) / weights.gather(1, items)
    return items, fractions.nan_to_num(0).clamp(0, 1)


@torch.no_grad()
def continue_prompts(
    model: Any,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    ends: Collection[int],
    temperature: float = 0.0,
    seeds: Sequence[int] = (),
    progress: Callable[[float], None] = lambda _: None,
) -> list[list[int]]:
    """Return the tokens after each prompt, up to its limit or without the end token that came.

    All rows begin at the same position, and a longer prompt is still being read while others
    write. So there is no padding, which not every architecture can mask.
    """
    if not prompts:
        return []
    device = model.get_input_embeddings().weight.device
    stops = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
    advance, texts = _Decoder(model, max(stops)), [list(prompt) for prompt in prompts]
    streams = [np.random.default_rng(seed) for seed in seeds]
    rows, writing = list(range(len(prompts))), set(range(len(prompts)))
    position, shared = min(map(len, prompts)), _shared_tokens(prompts)
    if shared >= max(LEAST_SHARED, 0.75 * position):  # a system prompt
        advance(torch.tensor([prompts[0][: shared - 1]], device=device))
        advance.keep([0] * len(prompts))
        position, fed = shared, [text[shared - 1 : shared] for text in texts]
    else:
        fed = [text[:position] for text in texts]
    first = position
    while writing:
        logits = advance(torch.tensor(fed, device=device))
        if temperature:
            draws = torch.tensor([streams[row].random() for row in rows])
            tokens = _sample(logits.float() / temperature, draws)[:, 0].tolist()
        else:
            tokens = logits.argmax(-1).tolist()
        for row, token in zip(rows, tokens, strict=True):
            if row not in writing or position < len(texts[row]):  # done, or still in its prompt
                continue
            if token not in ends:
                texts[row].append(token)
            if token in ends or len(texts[row]) == stops[row]:
                writing.remove(row)
        if 0 < len(writing) <= ACTIVE_FRACTION * len(rows):
            advance.keep([place for place, row in enumerate(rows) if row in writing])
            rows = sorted(writing)
        fed = [texts[row][position : position + 1] or texts[row][-1:] for row in rows]
        position += 1
        progress((position - first) / (max(stops) - first))
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def _shared_tokens(prompts: Sequence[list[int]]) -> int:
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


@torch.no_grad()
def complete(model: Any, tokenizer: Any, prompt: list[int], limit: int, stop: str = "") -> str:
    """Return the likeliest text after `prompt`, up to an end token or a `stop` within it."""
    device = model.get_input_embeddings().weight.device
    advance, ends = _Decoder(model, len(prompt) + limit), end_tokens(tokenizer)
    written: list[int] = []
    while len(written) < limit and not (stop and stop in tokenizer.decode(written).lstrip()):
        token = int(advance(torch.tensor([written[-1:] or prompt], device=device)).argmax())
        if token in ends:
            break
        written.append(token)
    return tokenizer.decode(written, skip_special_tokens=True)


class _Decoder:
    """A function from each row's further tokens to the logits that follow them."""

    def __init__(self, model: Any, capacity: int) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        self._cache.layers = [
            _PreallocatedLayer(capacity) if type(layer) is DynamicLayer else layer
            for layer in self._cache.layers
        ]
        known = inspect.signature(model.forward).parameters
        self._options: dict[str, Any] = {cache_argument(model): self._cache}
        self._options |= {"logits_to_keep": 1} if "logits_to_keep" in known else {}

    def __call__(self, tokens: Tensor) -> Tensor:
        # No mask is passed, so a start token that doubles as padding is still attended to.
        with quick_attention(tokens):
            return self._model(input_ids=tokens, use_cache=True, **self._options).logits[:, -1]

    def keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(cast(torch.LongTensor, torch.tensor(rows)))


def _cache_bytes_per_token(model: BlockModel) -> int:
    values = model.config.to_dict()  # some configs refuse attributes that vary by layer
    heads = values.get("num_attention_heads") or model.config.num_attention_heads
    head_width = values.get("head_dim") or model.width // heads
    width = (values.get("num_key_value_heads") or heads) * head_width
    return 2 * matmul_type(model.device).itemsize * len(model.blocks) * width
