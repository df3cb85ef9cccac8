"""All that the Snakefile and its rules ask of the library."""

import atexit
import logging
import math
import os
import shlex
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from gsqflow.commands import rerun
from gsqflow.config.loading import load_config
from gsqflow.display import console, exit_with, plain_errors
from gsqflow.planning.estimates import Estimates
from gsqflow.planning.jobs import Job
from gsqflow.planning.loaders import stock_loader_notice
from gsqflow.planning.plan import Plan
from gsqflow.runner.attempt import Attempt
from gsqflow.runner.gpus import visible_gpus
from gsqflow.runner.launch import CONFIG_VARIABLE
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.output import survey
from gsqflow.store.worklist import Worklist

# Tells the Snakefile on a compute node which manifest to follow in place of the config file.
OUTPUT_VARIABLE = "GSQFLOW_OUTPUT"
CLUSTER_THREADS, THREADS_PER_GPU = 8, 4
LEAST_MINUTES = 15


def open_flow(workflow: Any) -> "Rules":
    with plain_errors():
        if workflow.is_main_process:
            return Flow(workflow)
        layout = Layout(Path(os.environ[OUTPUT_VARIABLE]))
        return Rules(workflow, Plan(require_manifest(layout)), layout)


class Rules:
    """What rules are declared from. On a compute node, which runs one job, it is all there is."""

    def __init__(self, workflow: Any, plan: Plan, layout: Layout) -> None:
        self._workflow, self._config, self._layout = workflow, plan.config, layout
        self._jobs = {job.key: job for job in plan.jobs.values()}
        self._estimates = Estimates(plan)
        self._stages = Path(workflow.basedir) / "stages"

    @property
    def _local(self) -> bool:
        """Known only once the Snakefile has been read."""
        return self._workflow.is_main_process and self._workflow.local_exec

    @cached_property
    def _gpus(self) -> list[str]:
        return visible_gpus() if self._local and self._config.device != "cpu" else []

    def path(self, pattern: str) -> str:
        return str(self._layout.root / pattern)

    @property
    def streaming_keys(self) -> str:
        """A pattern for the keys of the jobs that read from the hub."""
        return "|".join(key for key, job in self._jobs.items() if job.hub_sources) or "none"

    @property
    def command(self) -> str:
        return self.command_for("{rule}")

    def command_for(self, stage: str) -> str:
        def quoted(value: object) -> str:
            return shlex.quote(str(value)).replace("{", "{{").replace("}", "}}")

        return (
            f"{quoted(sys.executable)} -P -m gsqflow.runner.client "
            f"{quoted(self._stages)}/{stage}.py --output={quoted(self._layout.root)} "
            "--key {wildcards.key} --threads {threads}"
        )

    def threads(self, wildcards: Any) -> int:
        """Jobs that can't each have a GPU take all cores: the count is part of the bytes."""
        job = self._jobs.get(wildcards.key)
        processes = job.processes(self._config) if job else 1
        if not self._local:
            return self._config.threads or max(CLUSTER_THREADS, THREADS_PER_GPU * processes)
        # The profile sets --cores, which keeps Snakemake from reading -j as its alias.
        settings = self._workflow.resource_settings
        cores = min(filter(None, (settings.cores, settings.nodes)), default=1)
        share = cores * processes // len(self._gpus) if self._gpus else cores
        return self._config.threads or max(1, share)

    @property
    def resources(self) -> dict[str, Callable[..., Any]]:
        """What a job asks of a cluster. Memory and time double with each retry."""
        slurm = self._config.slurm

        def gpu(wildcards: Any) -> int | None:
            job = self._jobs[wildcards.key]
            on_gpu = job.uses_gpu and self._config.device != "cpu"
            return job.processes(self._config) if on_gpu else None

        def memory(wildcards: Any, attempt: int) -> int:
            needed = self._estimates.host_memory_bytes(self._jobs[wildcards.key])
            return math.ceil(1.25 * needed / 1e6 * slurm.memory_factor * 2 ** (attempt - 1))

        def minutes(wildcards: Any, attempt: int) -> int:
            seconds = self._estimates.seconds(self._jobs[wildcards.key], self.threads(wildcards))
            return math.ceil(
                (LEAST_MINUTES + seconds / 60) * slurm.time_factor * 2 ** (attempt - 1)
            )

        def partition(wildcards: Any) -> str | None:
            return (slurm.gpu_partition if gpu(wildcards) else None) or slurm.partition

        return {
            "gpu": gpu,
            "gpu_model": lambda wildcards: slurm.gpu_model if gpu(wildcards) else None,
            "mem_mb": memory,
            "runtime": minutes,
            "slurm_partition": partition,
            "slurm_account": lambda _: slurm.account,
        }

    def inputs(self, wildcards: Any) -> list[str]:
        self._lift_core_limit(wildcards)
        return []

    def targets(self, wildcards: Any) -> list[str]:
        return []

    def on_start(self) -> None:
        """Nothing: the main process has readied the output folder."""

    def on_end(self, succeeded: bool) -> None:
        """Nothing: the main process reports."""

    def _lift_core_limit(self, wildcards: Any) -> None:
        """Or Snakemake would cut a job's threads down to this machine's cores."""
        self._workflow.global_resources["_cores"] = max(
            self._workflow.resource_settings.cores or 1, self.threads(wildcards)
        )


class Flow(Rules):
    """The main process: decides which jobs run, and watches them."""

    def __init__(self, workflow: Any) -> None:
        files = [os.environ[CONFIG_VARIABLE]] if CONFIG_VARIABLE in os.environ else []
        files += workflow.overwrite_configfiles
        paths = list(map(Path, files)) or [Path(workflow.basedir) / "config" / "config.yaml"]
        config = load_config(paths, workflow.config_settings.config)
        self._work = survey(config, look_only=workflow.output_settings.dryrun)
        if redo := rerun.requested(self._work):
            self._work = Worklist(self._work.plan, self._work.layout, redo=redo)
            verb = "Would recompute" if workflow.output_settings.dryrun else "Recomputing"
            console(stderr=True).print(f"{verb} {', '.join(job.name for job in redo)}.")
        if self._work.pending and (notice := stock_loader_notice(self._work.plan)):
            console(stderr=True).print(notice, style="yellow")
        super().__init__(workflow, self._work.plan, self._work.layout)
        self._pending = set(self._work.pending)
        self._attempt = Attempt(self._work)
        self._mark = str(self._layout.attempt_mark(self._attempt.number))
        self._interrupted = False
        self._config_file = paths[0]
        # Or each compute node would parse the config file, and fail on one that is being edited.
        workflow.config_settings.configfiles = []

    def inputs(self, wildcards: Any) -> list[str]:
        """A finished job has no inputs, so nothing can make Snakemake repeat it.

        Any other waits for this attempt's mark, so nothing can make Snakemake skip it.
        """
        self._refuse_forcing()
        self._lift_core_limit(wildcards)
        job = self._jobs.get(wildcards.key)
        if job not in self._pending:
            return []
        return [self._mark, *self._stamps(job.upstream)]

    def targets(self, wildcards: Any) -> list[str]:
        """List jobs in order: Snakemake's recursion would overflow on one long chain."""
        self._refuse_forcing()
        lasting = tuple(filter(self._work.is_lasting, self._jobs.values()))
        mark = [] if not self._pending and self._work.is_tidy() else [self._mark]
        return [*mark, *self._stamps(lasting)]

    def on_start(self) -> None:
        os.environ[OUTPUT_VARIABLE] = str(self._layout.root)
        with plain_errors():
            self._attempt.begin(self._stages, self._gpus if self._local else None)
        atexit.register(self.on_end, succeeded=False)
        for handler in logging.getLogger("snakemake.logging").handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(self._is_news)

    def on_end(self, succeeded: bool) -> None:
        atexit.unregister(self.on_end)
        self._attempt.end(succeeded, self._interrupted)

    def _stamps(self, jobs: tuple[Job, ...]) -> list[str]:
        """Leave out finished results that `on_start` has yet to bring back."""
        wanted = (job for job in jobs if job in self._pending or self._work.is_stamped(job))
        return [str(self._layout.stamp(job)) for job in wanted]

    def _is_news(self, record: logging.LogRecord) -> bool:
        """Keep Snakemake's account of each job off the terminal. Its own log file has it all."""
        if "on user request" in str(record.msg) or "Will exit after" in str(record.msg):
            self._interrupted = True
        settings = self._workflow.output_settings
        if settings.verbose or settings.printshellcmds:
            return True
        explained = self._interrupted or self._attempt.progress.has_failures()
        return record.levelno >= logging.WARNING and not explained

    def _refuse_forcing(self) -> None:
        """Forcing would only stamp finished results again, and look as if it had worked."""
        settings = self._workflow.dag_settings
        if settings.forceall or settings.forcetargets or settings.forcerun:
            exit_with(
                "Snakemake's -f, -F and -R don't recompute gsqflow's results. Use "
                f"`gsqflow rerun {shlex.quote(str(self._config_file))} --layer N --stage STAGE`, "
                f"or delete that stage's folder in {self._layout.root}."
            )
