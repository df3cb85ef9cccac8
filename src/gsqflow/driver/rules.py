"""What Snakemake's rules are declared from: paths, commands and resources."""

import math
import shlex
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from gsqflow.config import variants
from gsqflow.config.schema import Config
from gsqflow.jobs.gpus import visible_gpus
from gsqflow.pipeline.estimates import Estimates
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.plan import Plan

CLUSTER_THREADS, THREADS_PER_GPU = 8, 4
LEAST_MINUTES = 15


def variant_of(wildcards: Any) -> str:
    return wildcards.get("variant", "")


class Rules:
    """On a compute node, which runs one job, this is all there is."""

    variant_pattern = variants.NAME

    def __init__(self, workflow: Any, root: Path, plans: Mapping[str, Plan]) -> None:
        """`plans` are by variant, and a run that has none is under no name."""
        self._workflow, self._root, self._plans = workflow, root, plans
        self._is_sweep = "" not in plans
        self._jobs = {(n, job.key): job for n, plan in plans.items() for job in plan.jobs.values()}
        self._estimates = {name: Estimates(plan) for name, plan in plans.items()}
        self._stages = Path(workflow.basedir) / "stages"

    @property
    def _local(self) -> bool:
        """Known only once the Snakefile has been read."""
        return self._workflow.is_main_process and self._workflow.local_exec

    @cached_property
    def _gpus(self) -> list[str]:
        device = next(iter(self._plans.values())).config.device
        return visible_gpus() if self._local and device != "cpu" else []

    def path(self, pattern: str) -> str:
        return str(
            self._root / (f"{variants.FOLDER}/{{variant}}" if self._is_sweep else "") / pattern
        )

    @property
    def streaming_keys(self) -> str:
        """A pattern for the keys of the jobs that read from the hub."""
        return "|".join(job.key for job in self._jobs.values() if job.hub_sources) or "none"

    @property
    def command(self) -> str:
        return self.command_for("{rule}")

    def command_for(self, stage: str) -> str:
        def quoted(value: object) -> str:
            return shlex.quote(str(value)).replace("{", "{{").replace("}", "}}")

        # A variant's name holds nothing that a shell would act on.
        variant = f"/{variants.FOLDER}/{{wildcards.variant}}" if self._is_sweep else ""
        return (
            f"{quoted(sys.executable)} -P -m gsqflow.jobs.client "
            f"{quoted(self._stages)}/{stage}.py --output={quoted(self._root)}{variant} "
            "--key {wildcards.key} --threads {threads}"
        )

    def threads(self, wildcards: Any) -> int:
        """Jobs that can't each have a GPU take all cores: the count is part of the bytes."""
        if (job := self._job(wildcards)) is None:
            return 1
        config = self._config(wildcards)
        launch = job.launch(config)
        processes = 1 if launch.ray_address else launch.processes
        if not self._local:
            return config.threads or max(CLUSTER_THREADS, THREADS_PER_GPU * processes)
        # The profile sets --cores, which keeps Snakemake from reading -j as its alias.
        settings = self._workflow.resource_settings
        cores = min(filter(None, (settings.cores, settings.nodes)), default=1)
        share = cores * processes // len(self._gpus) if self._gpus else cores
        return config.threads or max(1, share)

    @property
    def resources(self) -> dict[str, Callable[..., Any]]:
        """What a job asks of a cluster. Memory and time double with each retry."""

        def parts(wildcards: Any) -> tuple[Job, Config, Estimates]:
            name = variant_of(wildcards)
            return self._jobs[name, wildcards.key], self._config(wildcards), self._estimates[name]

        def gpu(wildcards: Any) -> int | None:
            job, config, _ = parts(wildcards)
            return job.gpus(config) or None

        def memory(wildcards: Any, attempt: int) -> int:
            job, config, estimates = parts(wildcards)
            needed = 1.25 * estimates.host_memory_bytes(job) / 1e6
            return math.ceil(needed * config.slurm.memory_factor * 2 ** (attempt - 1))

        def minutes(wildcards: Any, attempt: int) -> int:
            job, config, estimates = parts(wildcards)
            needed = LEAST_MINUTES + estimates.seconds(job, self.threads(wildcards)) / 60
            return math.ceil(needed * config.slurm.time_factor * 2 ** (attempt - 1))

        def partition(wildcards: Any) -> str | None:
            slurm = self._config(wildcards).slurm
            return (slurm.gpu_partition if gpu(wildcards) else None) or slurm.partition

        def gpu_model(wildcards: Any) -> str | None:
            return self._config(wildcards).slurm.gpu_model if gpu(wildcards) else None

        return {
            "gpu": gpu,
            "gpu_model": gpu_model,
            "mem_mb": memory,
            "runtime": minutes,
            "slurm_partition": partition,
            "slurm_account": lambda wildcards: self._config(wildcards).slurm.account,
        }

    def inputs(self, wildcards: Any) -> list[str]:
        self._lift_core_limit(wildcards)
        return []

    def targets(self, wildcards: Any) -> list[str]:
        return []

    def allocations(self, wildcards: Any) -> list[str]:
        return []

    def on_start(self) -> None:
        """Nothing: the main process has readied the output folder."""

    def on_end(self, succeeded: bool) -> None:
        """Nothing: the main process reports."""

    def _job(self, wildcards: Any) -> Job | None:
        return self._jobs.get((variant_of(wildcards), wildcards.key))

    def _config(self, wildcards: Any) -> Config:
        return self._plans[variant_of(wildcards)].config

    def _lift_core_limit(self, wildcards: Any) -> None:
        """Or Snakemake would cut a job's threads down to this machine's cores."""
        self._workflow.global_resources["_cores"] = max(
            self._workflow.resource_settings.cores or 1, self.threads(wildcards)
        )
