"""The results that a job reads."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gsqflow.activations.routed import RoutedTokens
from gsqflow.activations.sets import ActivationSet
from gsqflow.activations.shares import Shares
from gsqflow.formats.block import QuantizedBlock
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import TOKENS, WEIGHTS
from gsqflow.store.results import Results
from gsqflow.tensor_files import load_tensors


class Input:
    """One of them. Its files are checked against its record before the first is read."""

    def __init__(self, job: Job, results: Results, device: torch.device) -> None:
        self._job, self._results, self._device = job, results, device
        self.record = results.require(job, verify=False)[1]
        self.metrics = self.record.metrics

    @cached_property
    def folder(self) -> Path:
        return self._results.require(self._job)[0]

    def load(self, name: str) -> dict[str, Tensor]:
        """Check and read one file. The others may be many times as large."""
        folder = self._results.require(self._job, only=name)[0]
        return load_tensors(folder / name, self._device)

    def open(self) -> Checkpoint:
        """Open all of its tensors, which are read as they are needed."""
        return Checkpoint(self.folder / name for name in self.record.files)

    def tokens(self) -> Tensor:
        return self.load(TOKENS)["tokens"].long()

    def scored(self) -> Tensor | None:
        """Mark the positions of `tokens` that count in a score, unless all do."""
        return self.load(TOKENS).get("scored")

    def weights(self) -> QuantizedBlock[Any]:
        return QuantizedBlock.from_tensors(self.load(WEIGHTS))

    def activations(self) -> ActivationSet:
        return ActivationSet(self.folder, self._job.feeds_layer, self._device, self._streams_differ)

    def routed(self, shares: Shares) -> RoutedTokens:
        return RoutedTokens.open(self.folder, self._device, self._streams_differ, shares)

    @property
    def _streams_differ(self) -> bool:
        return self.metrics["streams"] == 2
