"""What a stage script is given."""

import math
import resource
import sys
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gsqflow.activations.routed import RoutedTokens
from gsqflow.activations.sets import ActivationSet
from gsqflow.config import allocation_file
from gsqflow.config.groups import in_part
from gsqflow.config.recipe import Quant, Recipe
from gsqflow.device import set_cpu_precision
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import QuantizedWeight
from gsqflow.jobs.signals import StopSignals
from gsqflow.jobs.triton_support import uses_triton
from gsqflow.models.adapter import BlockModel
from gsqflow.models.block import Block
from gsqflow.models.checkpoint import Checkpoint
from gsqflow.models.experts import Experts
from gsqflow.models.gguf.checkpoint import GgufCheckpoint
from gsqflow.pipeline.choice import schemes_of
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.spec import Spec
from gsqflow.store.layout import Layout, export_paths
from gsqflow.store.records import Record, Usage
from gsqflow.store.results import Results
from gsqflow.store.status import JobStatus
from gsqflow.tensor_files import WEIGHTS, load_tensors, save_tensors
from gsqflow.training.process_group import SINGLE_PROCESS, ProcessGroup

Metrics = dict[str, Any]
SECONDS_BETWEEN_REPORTS = 1.0


class JobIO:
    """A stage reads its inputs through this, writes into `folder` and returns its figures."""

    def __init__(
        self,
        spec: Spec,
        job: Job,
        layout: Layout,
        status: JobStatus,
        device: torch.device,
        signals: StopSignals,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.process_group = process_group  # only its leader writes
        self.spec, self.config, self.job, self.layout = spec, spec.config, job, layout
        self.settings, self.device, self.signals = job.settings, device, signals
        self.folder = layout.scratch(job)
        self.earlier_seconds = 0.0  # spent by attempts whose checkpoint this one resumes
        self._status = status
        self._results = Results(layout)
        self._verified: set[str] = set()
        self._models: list[BlockModel] = []
        self._started = self._last_report = time.monotonic()
        self._first_report: tuple[float, int] | None = None
        self.input_digests = {
            upstream.name: self._results.require(upstream, verify=False)[1].digest
            for upstream in (*job.depends, *job.reads.values())
        }
        set_cpu_precision(self.config.cpu_precision)
        if job.allocation:
            path = self._results.require(job.allocation)[0] / allocation_file.NAME
            self.config = self.config.with_allocation(allocation_file.read_allocation(path))

    @property
    def layer(self) -> int:
        assert self.job.layer is not None
        return self.job.layer

    @property
    def recipe(self) -> Recipe:
        return self.config.recipe(self.layer)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started + self.earlier_seconds

    @cached_property
    def fused(self) -> bool:
        """Whether to use the Triton kernels."""
        return uses_triton(self.config.cuda.kernels, self.device)

    def model(self, folder: Path | None = None, checkpoint: Checkpoint | None = None) -> BlockModel:
        """Open the original model, or the one in `folder`, or either with other weights."""
        folder, trust = folder or self.spec.model.folder, self.config.trust_remote_code
        self._models.append(BlockModel(folder, self.device, trust, checkpoint))
        return self._models[-1]

    def exported_model(self) -> BlockModel:
        """Open the export that is scored."""
        path = self.input("export") / next(iter(export_paths(self.config.export).values()))
        if path.is_dir():
            return self.model(path)
        return self.model(checkpoint=GgufCheckpoint(path, self.model()))

    @cached_property
    def start_file(self) -> GgufCheckpoint | None:
        """The file that the run refines, if it does."""
        path = self.spec.start_file
        return GgufCheckpoint(path, self.model()) if path else None

    def unrefined(self, block: Block, refined: Iterable[str]) -> dict[str, Tensor]:
        """Return the block's parameters that stay as the file has them, if there is a file."""
        if not self.start_file:
            return {}
        trained = {f"{name}.weight" for name in refined}
        names = (name for name, _ in block.module.named_parameters() if name not in trained)
        return {n: self.start_file.read(self._key_of(n), device=self.device) for n in names}

    def file_weight(self, linear: str) -> QuantizedWeight:
        assert self.start_file
        return self.start_file.read_quantized(self._key_of(f"{linear}.weight"), self.device)

    def _key_of(self, name: str) -> str:
        return self._models[0].prefix(self.layer) + name

    def experts(self) -> Experts:
        experts = self.model().experts(self.layer)
        assert experts
        return experts

    def schemes(self, modules: Iterable[str]) -> dict[str, Quant]:
        """Return how each of these modules of the layer is quantized, if it is in this phase."""
        own = (name for name in modules if in_part(name, self.job.phase))
        return schemes_of(self.config, self.layer, own)

    def weights(self, role: str) -> QuantizedBlock:
        """Return the codes, scales and norms of a result: none, if the job reads no such one."""
        return QuantizedBlock.from_tensors(
            self.load(role, WEIGHTS) if role in self.job.reads else {}
        )

    def input(self, role: str) -> Path:
        """Return the folder of a result that the job reads, checked against its record."""
        folder, _ = self._results.require(self.job.reads[role], verify=role not in self._verified)
        self._verified.add(role)
        return folder

    def record(self, role: str) -> Record:
        return self._results.require(self.job.reads[role], verify=False)[1]

    def load(self, role: str, name: str) -> dict[str, Tensor]:
        return load_tensors(self.input(role) / name, self.device)

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        if self.process_group.is_rank_zero:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            save_tensors(self.folder / name, tensors)

    def activations(self) -> ActivationSet:
        streams_differ = self.record("activations").metrics["streams"] == 2
        return ActivationSet(self.input("activations"), self.layer, self.device, streams_differ)

    def routed(self) -> RoutedTokens:
        streams_differ = self.record("routed").metrics["streams"] == 2
        return RoutedTokens.open(self.input("routed"), self.device, streams_differ)

    def pack(self, role: str) -> Checkpoint:
        """Open a packed layer, or any result, whose tensors are read as they are needed."""
        return Checkpoint(self.input(role) / name for name in self.record(role).files)

    def report(self, done: int, total: int, loss: float | None = None) -> None:
        """Tell whoever is watching how far the job has come."""
        if not self.process_group.is_rank_zero:
            return
        now = time.monotonic()
        since, done_before = self._first_report = self._first_report or (now, done)
        if now - self._last_report < SECONDS_BETWEEN_REPORTS or done == done_before:
            return
        self._last_report = now
        self._status.done, self._status.total = done, total
        self._status.loss = loss if loss is not None and math.isfinite(loss) else None
        self._status.seconds_left = (now - since) / (done - done_before) * (total - done)
        self._status.save(self.layout, self.job)

    def usage(self) -> Usage:
        on_gpu = self.device.type == "cuda"
        unit = 1 if sys.platform == "darwin" else 1024
        return Usage(
            seconds=round(self.seconds, 3),
            loading_seconds=round(sum(model.loading_seconds for model in self._models), 3),
            peak_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
            peak_gpu_memory=torch.cuda.max_memory_allocated() if on_gpu else 0,
            device=torch.cuda.get_device_name() if on_gpu else "cpu",
            threads=torch.get_num_threads(),
        )
