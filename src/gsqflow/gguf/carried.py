"""Whether the tensors that an export copies from a base file are the model's own.

A converter transposes, reorders, splits and joins these, so they are compared by their values in
any order. Layers that predict further tokens aren't compared, since they change no output.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.gguf.checkpoint import compared_as, portions, values_of
from gsqflow.gguf.header import TensorPlace
from gsqflow.gguf.places import Places
from gsqflow.models.block_model import BlockModel

FROM_CONFIG = "rope_"  # how the names begin of the tensors that a converter works out
MOST_SORTED = 1 << 26  # values; larger tensors are tables, which converters leave in order
# What converters do to a vector: to gains that count from one, and to a recurrence's rates.
VECTOR_CHANGES: tuple[Callable[[Tensor], Tensor], ...] = (lambda v: v + 1, lambda v: -v.exp())

Stored = Mapping[str, TensorPlace]


def check_carried(
    model: BlockModel, base: Path, places: Places, by_layer: Mapping[str, Stored]
) -> None:
    """Refuse a file unless its tensors that weren't placed hold the rest of the model."""
    if difference := next(_differences(model, places, by_layer), None):
        raise GsqflowError(
            f"gguf.base: {base} isn't of this very model: {difference}. Convert this model, or "
            "set gguf.converter in its place, which also serves a family whose weights the "
            "converter changes."
        )


def holds_first_rows(place: TensorPlace, model: BlockModel, key: str) -> bool:
    """Whether a tensor is one of the model's matrices as it is, or the beginning of it."""
    shape, dtype = model.checkpoint.shape(key), compared_as(place)
    if place.shape[1:] != shape[1:] or place.rows > shape[0]:
        return False
    return all(
        torch.equal(finite_values(place, rows), model.read_rows(key, rows).cpu().to(dtype).float())
        for rows in portions(place.rows, shape[-1])
    )


def finite_values(place: TensorPlace, rows: range) -> Tensor:
    values = values_of(place, rows)
    if torch.stack(values.aminmax()).isinf().any():
        raise GsqflowError(
            "The base file holds infinite weights. If the model's are too large for f16, convert "
            "it with `--outtype bf16`, and name that file as gguf.base."
        )
    return values


def _differences(
    model: BlockModel, places: Places, by_layer: Mapping[str, Stored]
) -> Iterator[str]:
    for weight in places.missing:
        experts = None if weight.layer is None else model.experts(weight.layer)
        if weight.layer is None or (experts and weight.module == experts.local_name):
            yield f"it doesn't hold {weight}"  # which no converter changes
    placed = {key for name, key in model.source_keys.items() if name in places.found}
    placed |= {model.table_key(name) for name in model.table_names}
    keys = {str(layer): model.block_keys(layer) for layer in range(len(model.blocks))}
    for layer, own in (keys | {"": model.end_keys()}).items():
        ours = [key for key in own if key not in placed]
        theirs = {
            name: place
            for name, place in by_layer[layer].items()
            if name not in places.tensors and not name.startswith(FROM_CONFIG)
        }
        for key in list(ours):
            if twin := next((n for n, place in theirs.items() if _holds(place, model, key)), None):
                ours.remove(key)
                del theirs[twin]
        if (ours or theirs) and not _hold_together(theirs, model, ours):
            yield f"it doesn't hold {ours[0]}" if ours else f"the model has no {next(iter(theirs))}"


def _holds(place: TensorPlace, model: BlockModel, key: str) -> bool:
    shape, dtype = model.checkpoint.shape(key), compared_as(place)
    if len(shape) == 2 and holds_first_rows(place, model, key):
        return place.rows == shape[0] or shape[0] == model.config.vocab_size
    if not math.prod(place.shape) == math.prod(shape) <= MOST_SORTED:
        return False
    ours, theirs = model.checkpoint.read(key), _sorted([values_of(place)], dtype)
    if torch.equal(_sorted([ours], dtype), theirs):
        return True
    # A converter computes in float32, unless it is given float16.
    ours = ours if ours.dtype == torch.float16 else ours.float()
    rounding = 2 * torch.finfo(ours.dtype).eps
    return len(shape) == 1 and any(
        torch.allclose(_sorted([change(ours)], dtype), theirs, rtol=rounding, atol=0)
        for change in VECTOR_CHANGES
    )


def _hold_together(stored: Stored, model: BlockModel, keys: list[str]) -> bool:
    """Whether the tensors are the model's, split or joined."""
    count = sum(math.prod(place.shape) for place in stored.values())
    if count != sum(math.prod(model.checkpoint.shape(key)) for key in keys) or count > MOST_SORTED:
        return False
    dtype = min(map(compared_as, stored.values()), key=lambda each: each.itemsize)
    ours, theirs = map(model.checkpoint.read, keys), map(values_of, stored.values())
    return torch.equal(_sorted([*ours], dtype), _sorted([*theirs], dtype))


def _sorted(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([each.to(dtype).flatten() for each in tensors]).sort().values
