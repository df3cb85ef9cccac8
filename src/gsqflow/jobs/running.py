"""A job while one process works on it: its stage's script, its progress and its checkpoints."""

import math
import resource
import runpy
import sys
import time
from functools import partial
from pathlib import Path

import torch

from gsqflow.activations.overlap import Background
from gsqflow.device import limit_gpu_memory, set_cpu_precision, set_gpu_precision
from gsqflow.jobs import slurm
from gsqflow.jobs.checkpoints import CheckpointFile, CheckpointParts
from gsqflow.jobs.gpu_check import check_collective, check_device
from gsqflow.jobs.signals import Stopped, StopSignals
from gsqflow.log import logger
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.preflight import PREFLIGHT, suits_bfloat16
from gsqflow.planning.graph.train import TRAIN
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import Manifest
from gsqflow.store.metrics import SOURCE
from gsqflow.store.records import Usage, read_record
from gsqflow.store.results import Results
from gsqflow.store.status import JobStatus
from gsqflow.training.runtime import Runtime, Supervisor
from gsqflow.training.state import Resumable

SECONDS_BETWEEN_REPORTS = 1.0


class RunningJob(Supervisor):
    def __init__(
        self,
        spec: Manifest,
        job: Job,
        layout: Layout,
        status: JobStatus,
        signals: StopSignals,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.spec, self.job, self.layout = spec, job, layout
        self.status, self.signals = status, signals
        self._process_group = process_group  # of which only rank 0 writes
        results = Results(layout)
        self.input_digests = {
            upstream.name: results.require(upstream, verify=False)[1].digest
            for upstream in (*job.depends, *job.reads.values())
        }
        main, parts = layout.checkpoints(job)
        # An earlier release's checkpoint knows only of the inputs that its job had.
        known = {name: each for name, each in self.input_digests.items() if name not in job.unread}
        self._checkpoint = CheckpointFile(main, known)
        self._parts = CheckpointParts(parts, known, process_group)
        self.earlier_seconds = 0.0  # spent by attempts whose checkpoint this one resumes
        self._started = self._last_report = time.monotonic()
        self._first_report: tuple[float, int] | None = None
        self._saved_at, self._saving = 0.0, Background(torch.device("cpu"))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started + self.earlier_seconds

    def _suits_bfloat16(self) -> bool:
        """Return what preflight has found. `train` comes before that, and measures for itself."""
        if self.job.declaration in (TRAIN, PREFLIGHT):
            return True
        record = read_record(self.layout.root / PREFLIGHT.folders)
        return record is None or suits_bfloat16(record.metrics)

    def run_stage(self, script: Path, device: torch.device) -> tuple[Metrics, Usage]:
        """Run the stage's script, and return its metrics and the time and memory that it took."""
        config, launch = self.spec.config, self.job.launch(self.spec.config)
        stated = {"cpu": config.cpu_precision, "cuda": config.cuda.precision}
        is_suited = self._suits_bfloat16()
        auto = "auto" if is_suited else "float32"
        set_cpu_precision(auto if stated["cpu"] == "auto" else stated["cpu"])
        set_gpu_precision(auto if stated["cuda"] == "auto" else stated["cuda"])
        limit_gpu_memory(device, config.hardware.gpu_memory)
        runtime = Runtime(
            device=device,
            process_group=self._process_group,
            supervisor=self,
            scratch=self.layout.scratch(self.job),
            cuda=config.cuda,
            chooses_precision=stated[device.type] == "auto",
            suits_bfloat16=is_suited,
            validation_steps=config.validation_steps,
            micro_batch=launch.micro_batch,
            activation_checkpointing=launch.activation_checkpointing,
        )
        io = JobIO(self.spec, self.job, self.layout, runtime)
        if device.type == "cuda" and slurm.job_id():  # a local run checks its GPUs as it begins
            check_device(device, config.cuda.kernels)
            check_collective(self._process_group, device)
        # A GPU's state is saved from a copy on the host, while training goes on.
        with Background(device) as self._saving:
            run = runpy.run_path(str(script))["run"]
            metrics = {"kept": SOURCE} if io.is_idle else run(self.job.settings, io)
        on_gpu, unit = device.type == "cuda", 1 if sys.platform == "darwin" else 1024
        return metrics, Usage(
            seconds=round(self.seconds, 3),
            loading_seconds=round(io.loading_seconds, 3),
            peak_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
            peak_gpu_memory=torch.cuda.max_memory_allocated() if on_gpu else 0,
            device=torch.cuda.get_device_name() if on_gpu else "cpu",
            threads=torch.get_num_threads(),
        )

    def resume(self, state: Resumable) -> None:
        """Restore `state` from the job's checkpoint, if there is a whole one."""
        saved = self._checkpoint.load()
        parts = saved and self._parts.load(int(saved["steps_done"]), int(saved.get("parts", 0)))
        if saved and isinstance(parts, list):
            state.restore(saved, parts)
            self.earlier_seconds = float(saved["seconds"])
            logger.info("Resuming after step %d", state.steps_done)
        self._saved_at = self.seconds

    def after_step(self, state: Resumable) -> None:
        """Save if it is time to. Save and stop if any process has a signal, or no time left."""
        if self.job.declaration.trains:
            # A signal now ends in a checkpoint or, after the last step, in the finished result.
            self.signals.defer()
        due = self.seconds - self._saved_at >= 60 * self.spec.config.checkpoint_minutes
        due |= self.job.declaration.saves_each_step
        is_late = state.steps_done < state.steps and slurm.is_out_of_time()
        due, stopping = self._process_group.any(due, self.signals.received or is_late)
        if due or stopping:
            self._saving.wait()
            saved = state.gather() | {"seconds": torch.tensor(self.seconds)}
            if part := state.own_parts():
                self._parts.save(state.steps_done, part)
                saved["parts"] = self._process_group.sum(torch.tensor(1))  # so all have saved
            if self._process_group.is_rank_zero:
                self._saving.run(partial(self._save, saved))
            if stopping or part:
                self._saving.wait()
            self._process_group.any(True)  # a process that left now would have rank 0 killed
            self._saved_at = self.seconds
        if stopping:
            raise Stopped

    def _save(self, saved: dict[str, torch.Tensor]) -> None:
        self._checkpoint.save(saved)
        self._parts.remove_all_but(int(saved["steps_done"]))
        logger.info("Saved a checkpoint")

    def report(self, done: int, total: int, loss: float | None = None) -> None:
        if not self._process_group.is_rank_zero:
            return
        now = time.monotonic()
        if done < self.status.done:  # the job has begun a further pass, with a pace of its own
            self._first_report, self.status.done = None, done
        since, done_before = self._first_report = self._first_report or (now, done)
        if now - self._last_report < SECONDS_BETWEEN_REPORTS or done == done_before:
            return
        self._last_report = now
        self.status.done, self.status.total = done, total
        self.status.loss = loss if loss is not None and math.isfinite(loss) else None
        self.status.seconds_left = (now - since) / (done - done_before) * (total - done)
        self.status.save(self.layout, self.job)
