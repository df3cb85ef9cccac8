"""What the Snakefile asks of the library: which jobs run, and what each waits for."""

import atexit
import logging
import os
import shlex
from itertools import chain
from pathlib import Path
from typing import Any

from gsqflow.config.variants import load_sweep
from gsqflow.display import console, exit_with, plain_errors
from gsqflow.driver import rerun
from gsqflow.driver.launch import CONFIG_VARIABLE
from gsqflow.driver.rules import Rules, variant_of
from gsqflow.driver.whole_run import WholeRun
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.loaders import notices
from gsqflow.pipeline.plan import Plan
from gsqflow.store.manifest import require_manifest
from gsqflow.store.output import layouts_in, survey_all
from gsqflow.store.worklist import Worklist

# Tells the Snakefile on a compute node which manifests to follow in place of the config file.
OUTPUT_VARIABLE = "GSQFLOW_OUTPUT"
DEFAULT_JOBS_PER_SECONDS = 100, 1  # Snakemake's --max-jobs-per-timespan


def open_flow(workflow: Any) -> Rules:
    with plain_errors():
        if workflow.is_main_process:
            return Flow(workflow)
        root = Path(os.environ[OUTPUT_VARIABLE])
        plans = {name: Plan(require_manifest(each)) for name, each in layouts_in(root).items()}
        return Rules(workflow, root, plans)


class Flow(Rules):
    """The main process: decides which jobs run, and watches them."""

    def __init__(self, workflow: Any) -> None:
        files = [os.environ[CONFIG_VARIABLE]] if CONFIG_VARIABLE in os.environ else []
        files += workflow.overwrite_configfiles
        paths = list(map(Path, files)) or [Path(workflow.basedir) / "config" / "config.yaml"]
        sweep, dry = (
            load_sweep(paths, workflow.config_settings.config),
            workflow.output_settings.dryrun,
        )
        self._works = rerun.as_requested(survey_all(sweep, look_only=dry), dry)
        busy = (work.plan for work in self._works.values() if work.pending)
        for notice in dict.fromkeys(chain.from_iterable(map(notices, busy))):
            console(stderr=True).print(notice, style="yellow")
        super().__init__(workflow, sweep.root, {n: work.plan for n, work in self._works.items()})
        self._pending = {job for work in self._works.values() for job in work.pending}
        # Of the jobs with one key, the first variant's computes, and the others take its result.
        self._first_stamps: dict[str, str] = {}
        for work in self._works.values():
            for job in work.pending:
                self._first_stamps.setdefault(job.key, str(work.layout.stamp(job)))
        self._run = WholeRun(sweep.root, self._works)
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
        job = self._job(wildcards)
        if job is None or job not in self._pending:
            return []
        name = variant_of(wildcards)
        work, first = self._works[name], self._first_stamps[job.key]
        twin = [] if first == str(work.layout.stamp(job)) else [first]
        return [self._run.mark(name), *self._stamps(work, job.upstream), *twin]

    def targets(self, wildcards: Any) -> list[str]:
        """List jobs in order: Snakemake's recursion would overflow on one long chain."""
        self._refuse_forcing()
        stamps = [
            stamp
            for work in self._works.values()
            for stamp in self._stamps(work, tuple(filter(work.is_lasting, work.plan.jobs.values())))
        ]
        return [*self._run.marks(), *stamps]

    def allocations(self, wildcards: Any) -> list[str]:
        works = [work for work in self._works.values() if "allocate" in work.plan.jobs]
        if not works:
            exit_with("The target `allocation` needs a config in which `target_bits` has a choice.")
        stamps = (self._stamps(work, (work.plan.jobs["allocate"],)) for work in works)
        return [*self._run.marks(), *chain.from_iterable(stamps)]

    def on_start(self) -> None:
        os.environ[OUTPUT_VARIABLE] = str(self._root)
        with plain_errors():
            self._run.begin(self._stages, self._gpus if self._local else None)
        atexit.register(self.on_end, succeeded=False)
        self._drop_default_rate_limit()
        for handler in logging.getLogger("snakemake.logging").handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(self._is_news)

    def on_end(self, succeeded: bool) -> None:
        atexit.unregister(self.on_end)
        self._run.end(succeeded, self._interrupted)

    def _stamps(self, work: Worklist, jobs: tuple[Job, ...]) -> list[str]:
        """Leave out finished results that `on_start` has yet to bring back."""
        wanted = (job for job in jobs if job in self._pending or work.is_stamped(job))
        return [str(work.layout.stamp(job)) for job in wanted]

    def _is_news(self, record: logging.LogRecord) -> bool:
        """Keep Snakemake's account of each job off the terminal. Its own log file has it all."""
        if "on user request" in str(record.msg) or "Will exit after" in str(record.msg):
            self._interrupted = True
        settings = self._workflow.output_settings
        if settings.verbose or settings.printshellcmds:
            return True
        explained = self._interrupted or self._run.has_failures()
        return record.levelno >= logging.WARNING and not explained

    def _drop_default_rate_limit(self) -> None:
        """Under a limit, each finished job leaves a timer that fires for as long as jobs wait."""
        limit = self._workflow.scheduling_settings.max_jobs_per_timespan
        if limit and (limit.max_jobs, limit.timespan) == DEFAULT_JOBS_PER_SECONDS:
            self._workflow.scheduler.job_rate_limiter = None

    def _refuse_forcing(self) -> None:
        """Forcing would only stamp finished results again, and look as if it had worked."""
        settings = self._workflow.dag_settings
        if settings.forceall or settings.forcetargets or settings.forcerun:
            exit_with(
                "Snakemake's -f, -F and -R don't recompute gsqflow's results. Use "
                f"`gsqflow rerun {shlex.quote(str(self._config_file))} --layer N --stage STAGE`, "
                f"or delete that stage's folder in {self._root}."
            )
