"""Choosing how a layer trains, from its size and its device."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from gsqflow.device import free_bytes, portions
from gsqflow.training.objectives.base import Workspace
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import Schedule

# Both are projections. Below the first, a step on a Hopper GPU takes under about 30 ms, of which
# launches are a large part. Above the second, training takes minutes and repays a compilation.
MOST_GRAPH_OPERATIONS = 2e13
LEAST_COMPILED_OPERATIONS = 5e16
# Sampled weights, their gradients and sums, the original and the result; and what processes share.
WHOLE_BYTES_PER_WEIGHT, SHARED_BYTES_PER_WEIGHT = 24, 64
STEP_BYTES_PER_WEIGHT = 10  # the part of the first that exists only within a step
PLAIN_BYTES_PER_WEIGHT = 28  # what a draw keeps for its gradient, without the kernels
SUMS_BYTES_PER_WEIGHT = 20  # of the logits' gradients, where a step has several draws


@dataclass(frozen=True)
class Tuning:
    runtime: Runtime
    schedule: Schedule
    weights: int  # that are trained
    length: int  # of a window

    @property
    def graphs(self) -> bool:
        """Whether to replay steps as a CUDA graph, where all else allows that."""
        setting, short = self.runtime.cuda.graphs, self._operations < MOST_GRAPH_OPERATIONS
        return self._on_gpu and (short if setting == "auto" else setting)

    @property
    def compiled(self) -> bool:
        if (setting := self.runtime.cuda.compile) != "auto":
            return setting
        long = self._operations * self.schedule.gumbel.steps > LEAST_COMPILED_OPERATIONS
        return self._on_gpu and long and self.runtime.fused

    def workspace(self, held_out: range, folder: Path) -> Workspace:
        """Return what the objective may use, with the memory that training leaves to it."""
        device, process_group = self.runtime.device, self.runtime.process_group
        batches = self.schedule.batches(process_group)
        room = 0  # a CPU has the page cache
        if self._on_gpu and batches:
            per_weight = WHOLE_BYTES_PER_WEIGHT + SHARED_BYTES_PER_WEIGHT // process_group.size
            if self.schedule.gumbel.draws > 1:
                per_weight += SUMS_BYTES_PER_WEIGHT // process_group.size
            room = free_bytes(device) - per_weight * self.weights - self._pass_bytes
        sequences = sorted({*held_out, *(sequence for batch in batches for sequence in batch)})
        if self.compiled and self.runtime.cuda.compile == "auto":
            # Have torch run uncompiled what it fails to compile. The only switch is private.
            with suppress(AttributeError):
                torch._dynamo.config.suppress_errors = True
        return Workspace(
            device=device,
            sequences=sequences,
            training=self.schedule.sequences,
            batch=len(process_group.share(self.schedule.draw_batch)),
            folder=folder,
            room=room,
            compiled=self.compiled,
            loss=self.schedule.gumbel.loss,
            pool=self.schedule.pool,
            pool_room=self._pool_room,
        )

    def _pool_room(self) -> int:
        """Return the bytes that the state leaves free, less those of a step."""
        if not self._on_gpu:
            return 0
        per_weight = STEP_BYTES_PER_WEIGHT + (0 if self.runtime.fused else PLAIN_BYTES_PER_WEIGHT)
        if self.schedule.gumbel.draws > 1:
            per_weight += SUMS_BYTES_PER_WEIGHT
        return free_bytes(self.runtime.device) - per_weight * self.weights - self._pass_bytes

    @property
    def _pass_bytes(self) -> int:
        """The bytes of two passes, to allow for prefetched batches and the allocator's gaps."""
        return 2 * portions(self.runtime.device).training_pass

    @property
    def _on_gpu(self) -> bool:
        return self.runtime.device.type == "cuda"

    @property
    def _operations(self) -> float:
        """The floating-point operations of one process in one step."""
        tokens = self.length * self.schedule.gumbel.batch / self.runtime.process_group.size
        return 6 * self.weights * tokens
