"""Interleaved experts (gpt-oss's), which an export holds joined, as vLLM takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gsqflow.export.writer import Entry
from gsqflow.models.experts.joint import joint_key, usual_keys
from gsqflow.models.experts.routed import Experts


def with_joint_experts(entries: list[Entry], experts: Experts | None) -> list[Entry]:
    """Return a layer's entries as they are exported."""
    if not experts or not experts.layout.is_interleaved:
        return entries
    by_key, exported = {entry.key: entry for entry in entries}, []
    for key in dict.fromkeys(map(joint_key, by_key)):
        parts = [by_key[part] for part in usual_keys(key)]
        entry = replace(parts[0], key=key)
        if len(parts) > 1:
            shape = [len(parts) * entry.shape[0], *entry.shape[1:]]
            entry = replace(entry, shape=shape, read=partial(_interleaved, parts))
        exported.append(entry)
    return exported


def _interleaved(parts: Sequence[Entry]) -> Iterator[Tensor]:
    yield torch.stack([torch.cat([*part.read()]) for part in parts], dim=1).flatten(0, 1)
