"""What the Snakefile asks of the library: which jobs run, and what each waits for."""

import atexit
import logging
import math
import os
import re
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gsqflow.config import allocation_file
from gsqflow.config.schema import Config
from gsqflow.config.variants import Sweep
from gsqflow.display import exit_with, plain_errors, warn
from gsqflow.driver import real_files, rerun
from gsqflow.driver.configs import read_sweep
from gsqflow.driver.graph import GroupedGraph, RunGraph, TrueGraph
from gsqflow.driver.grouping import grouped_graphs, write_group_tickets
from gsqflow.driver.launch import restore_temporary_folder
from gsqflow.driver.rules import NO_MATCH, InputFunction, Rules, processes_here, variant_of, widest
from gsqflow.driver.slurm_plugin import mend_plugin
from gsqflow.driver.snakemake_internals import Snakemake
from gsqflow.driver.stopping import Stopper, ending_at_once
from gsqflow.driver.whole_run import WholeRun
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import EXPORTS
from gsqflow.machine import visible_gpus
from gsqflow.planning.cost.hardware import Machine, trial_notices
from gsqflow.planning.cost.job_groups import requested_minutes
from gsqflow.planning.cost.written_text import written_text_notices
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.texts import streaming_jobs
from gsqflow.planning.notices import notices
from gsqflow.store import comparison
from gsqflow.store.layout import REPORT, Layout, is_sweep
from gsqflow.store.output import survey_all
from gsqflow.store.publishing import EDITED
from gsqflow.store.release import is_released
from gsqflow.store.survey import FOR_A_PLAN, FOR_A_RUN
from gsqflow.store.verdict import memory_problems, time_problems, with_a_pointer

# Tells the Snakefile on a compute node which output to follow in place of the config file.
OUTPUT_VARIABLE = "GSQFLOW_OUTPUT"
FRAMES_PER_JOB = 3  # of Snakemake's recursion from a target to the first job
REPORTED_SUFFIXES = (".json", ".csv", ".yaml")  # of the published files that `--report` holds


def open_flow(workflow: Any, config: dict[str, Any]) -> Rules:
    snakemake = Snakemake(workflow)
    snakemake.drop_empty_temporary_folder()
    restore_temporary_folder()
    with ending_at_once(), plain_errors():
        if not snakemake.is_main_process and not snakemake.is_module:
            root = Path(os.environ[OUTPUT_VARIABLE])
            return Rules(snakemake, root, is_sweep(root))
        sweep = read_sweep(snakemake, config)
        if not snakemake.is_main_process:
            return Rules(snakemake, sweep.root, sweep.has_variants)
        flows = snakemake.shared_state()
        if sweep.root not in flows:
            flows[sweep.root] = Flow(snakemake, sweep)
        if flows[sweep.root].sweep != sweep:
            raise GsqflowError(f"Two gsqflow modules write to {sweep.root}. Give each an `output`.")
        return flows[sweep.root]


class Flow(Rules):
    """The main process: decides which jobs run, and watches them."""

    def __init__(self, snakemake: Snakemake, sweep: Sweep) -> None:
        super().__init__(snakemake, sweep.root, sweep.has_variants)
        self.sweep = sweep
        # A dry run spares itself hashing the model, unless a target needs the true keys.
        names_a_key = any(re.search(r"[0-9a-f]{16}(\.done)?$", word) for word in sys.argv[1:])
        only_looks = snakemake.is_dry_run and not names_a_key
        self._works = survey_all(sweep, FOR_A_PLAN if only_looks else FOR_A_RUN)
        self._jobs = {
            (name, job.key): job
            for name, work in self._works.items()
            for job in work.plan.jobs.values()
        }
        self._estimates = {
            name: work.estimates(Machine.on_a_cluster(work.plan.config))
            for name, work in self._works.items()
        }
        streaming = (job.key for job in streaming_jobs(self._jobs.values()))
        self.streaming_keys = "|".join(streaming) or NO_MATCH
        self.file_pattern = real_files.file_pattern()
        self._graphs: dict[str, RunGraph] = {}
        self._first_stamps: dict[str, str] = {}
        self._outputs: set[str] | None = None  # those that Snakemake will make, once it knows
        self._run: WholeRun | None = None
        self._stopper = snakemake.shared_state().setdefault(Stopper, Stopper())
        # Whether our progress stands in for Snakemake's account of the run.
        self._has_terminal = not (snakemake.is_verbose or snakemake.has_other_rules)
        snakemake.filter_terminal(self._is_news)
        snakemake.around_dag(self._before_dag, self._after_dag)
        if not snakemake.is_module:
            # Or each compute node would parse the file, and fail on one that is being edited.
            snakemake.keep_config_files_from_jobs()
            os.environ[OUTPUT_VARIABLE] = str(self._root)

    @property
    def resources(self) -> dict[str, Callable[..., Any]]:
        return super().resources | {"mem_mb": self._megabytes, "runtime": self._minutes}

    def reads(self, role: str) -> InputFunction:
        return lambda wildcards: self._graph(wildcards).reads(self._job(wildcards), role)

    def waits_for(self, wildcards: Any) -> list[str]:
        graph, job = self._graph(wildcards), self._job(wildcards)
        if job not in graph.pending:
            return graph.waits_for(job)
        self._require_planned(graph.stamp(job))
        self._snakemake.allow_threads(self.threads(wildcards))
        firsts = {self._first_stamps[member.key] for member in graph.group(job)}
        return [*graph.waits_for(job), *sorted(firsts - {graph.stamp(job)})]

    def targets(self, wildcards: Any) -> list[str]:
        paths = [path for graph in self._graphs.values() for path in graph.everything()]
        is_busy = any(graph.pending for graph in self._graphs.values())
        # The end of any attempt writes the table and the release.
        if self._snakemake.runs_jobs and not is_busy and not self._is_concluded:
            paths.append(next(iter(self._graphs.values())).mark)
        return paths

    def reported(self, wildcards: Any) -> list[str]:
        """The files for Snakemake's `--report`."""
        if self._snakemake.runs_jobs:
            return []
        paths = []
        for graph in self._graphs.values():
            root = graph.work.layout.root
            for job in graph.work.finished:
                names = [n for n in job.declaration.published if n.endswith(REPORTED_SUFFIXES)]
                if names and graph.work.is_in_place(job):
                    paths += [root / name for name in names if (root / name).exists()]
            if graph.has_current_report:
                paths.append(root / REPORT)
        if self._is_sweep and self._is_compared():
            paths.append(self._root / comparison.NAME)
        return list(map(str, paths))

    def allocations(self, wildcards: Any) -> list[str]:
        paths = []
        for graph in self._graphs.values():
            if job := real_files.job_of(graph.work.plan, allocation_file.NAME):
                paths += graph.result_of(job)
        if not paths:
            exit_with("The target `allocation` needs a config in which a target has a choice.")
        return paths

    def file_inputs(self, wildcards: Any) -> list[str]:
        """What must be done before a real file is up to date."""
        graph = self._graph(wildcards)
        with plain_errors():
            job = real_files.require_job_of(
                graph.work, wildcards.file, self._snakemake.target_files
            )
        if not graph.is_in_place(job):
            self._require_planned(graph.mark)
        # A model's folder holds its card, which states the scores and is written with the report.
        has_card = any(e.is_folder and e.path == wildcards.file for e in EXPORTS.values())
        return [*graph.result_of(job), *([str(graph.work.layout.root / REPORT)] * has_card)]

    def report_inputs(self, wildcards: Any) -> list[str]:
        graph = self._graph(wildcards)
        path, forced = str(graph.work.layout.root / REPORT), self._snakemake.forced
        is_forced = path in forced.files or self.report_command in forced.commands
        if graph.has_current_report and not is_forced:
            return graph.everything()
        self._require_planned(graph.mark)
        return [graph.mark, *graph.everything()]

    def _before_dag(self) -> None:
        snakemake = self._snakemake
        commands = {self.command(stage): stage for stage in STAGES}
        snakemake.keep_forceall_from_module([*commands, self.report_command])
        with plain_errors():
            self._works = rerun.as_requested(self._works, snakemake, commands)
        if self._is_real_run and not snakemake.runs_locally:
            self._graphs = {**grouped_graphs(self._works, self._estimates, snakemake.target_files)}
        else:
            graph_type = RunGraph if snakemake.runs_jobs else TrueGraph
            self._graphs = {
                name: graph_type(work, self._is_real_run) for name, work in self._works.items()
            }
        for graph in self._graphs.values():
            snakemake.force(graph.mark)
            # Of the jobs with one key, the first variant's computes, and the others share.
            for job in graph.work.pending:
                self._first_stamps.setdefault(job.key, graph.group_stamp(job))
            # A stamp that comes back with its result needs an attempt, and no job.
            targets = snakemake.target_files
            named = (job for job in graph.work.finished if graph.stamp(job) in targets)
            if snakemake.runs_jobs and not all(map(graph.work.is_stamped, named)):
                snakemake.add_target(graph.mark)
        snakemake.leave_staleness_to_us([*commands, self.report_command])
        snakemake.require_files_in(self._root)
        if not snakemake.only_touches:
            snakemake.around_jobs(self._start, self._end)
        if not snakemake.runs_jobs:
            self._has_terminal = False
        sys.setrecursionlimit(sys.getrecursionlimit() + FRAMES_PER_JOB * len(self._jobs))

    def _after_dag(self) -> None:
        """Narrow the work to what the targets need, and say what that is."""
        snakemake = self._snakemake
        if not snakemake.runs_jobs:
            return
        self._outputs = snakemake.outputs_to_make()
        if snakemake.has_nothing_to_do:
            self._has_terminal = False
        for name, graph in self._graphs.items():
            work = graph.work
            activations = (job for job in work.plan.jobs.values() if job.makes_activations)
            snakemake.keep_temporary(map(graph.stamp, filter(work.is_lasting, activations)))
            chosen = {job for job in work.pending if graph.group_stamp(job) in self._outputs}
            self._works[name] = work.narrowed_to(chosen)
        rerun.announce(self._works, snakemake.is_dry_run)
        said: list[str] = []
        for name, work in self._works.items():
            said += [f"{path} {EDITED}" for path in work.publisher.edited()]
            if not work.pending:
                continue
            said += [*work.notices, *notices(work.plan)]
            if snakemake.runs_locally:  # as a warning only, since the projections may be off
                said += trial_notices(work.plan.config, on_gpu=bool(self._gpus))
                said += written_text_notices(work.pending, work.estimates())
                said += with_a_pointer(memory_problems(work, work.estimates()))
            else:
                said += trial_notices(work.plan.config, self._estimates[name].machine.on_gpu)
                said += with_a_pointer(time_problems(work, self._estimates[name]))
        for notice in dict.fromkeys(said):
            warn(notice)

    def _start(self) -> None:
        outputs = self._outputs or set()
        attempts = {n: graph.attempt for n, graph in self._graphs.items() if graph.mark in outputs}
        if not attempts:  # only a user's own rules have work
            return
        reported = [
            n for n, work in self._works.items() if str(work.layout.root / REPORT) in outputs
        ]
        run = WholeRun(self._root, self._works, attempts, reported, self._has_terminal)
        with ending_at_once(), plain_errors():
            run.begin(self._scripts, self._gpus if self._snakemake.runs_locally else None)
        self._run = run
        if not self._snakemake.runs_locally:
            mend_plugin()
            for name in attempts:
                if isinstance(graph := self._graphs[name], GroupedGraph):
                    threads = partial(self._threads, config=self._config(name))
                    write_group_tickets(graph, self._works[name], self._estimates[name], threads)
        atexit.register(self._end, succeeded=False)
        self._stopper.watch()
        self._snakemake.drop_default_rate_limit()

    def _end(self, succeeded: bool) -> bool:
        """Tell whether all is written that follows the jobs."""
        atexit.unregister(self._end)
        self._stopper.end()
        return self._run is None or self._run.end(succeeded, self._stopper.was_interrupted)

    @property
    def _is_real_run(self) -> bool:
        return self._snakemake.runs_jobs and not self._snakemake.is_dry_run

    @cached_property
    def _is_concluded(self) -> bool:
        """Whether the release, and a sweep's table, are up to date."""
        has_table = not self._is_sweep or self._is_compared()
        return has_table and is_released(Layout(self._root), self._works, self._is_real_run)

    def _is_compared(self) -> bool:
        """Whether a sweep's table is up to date."""
        return comparison.is_written(self._root, comparison.comparison_rows(self._works))

    def _is_news(self, record: logging.LogRecord) -> bool:
        """Whether a line of Snakemake's own reaches the terminal."""
        if not (self._has_terminal and self._snakemake.wants_dag):
            return True
        if record.levelno < logging.WARNING:
            return False
        # Once the run is interrupted or a job has given its error, Snakemake's only repeat that.
        return not (self._stopper.was_interrupted or (self._run and self._run.has_failures()))

    def _require_planned(self, output: str) -> None:
        """An attempt's jobs are fixed as it starts, but a user's checkpoint may ask for more."""
        if self._outputs is not None and output not in self._outputs:
            exit_with(
                f"A rule asks for more of {self._root} after a checkpoint. Name those files in "
                "the input of your target rule too, so that gsqflow knows of them from the start."
            )

    def _graph(self, wildcards: Any) -> RunGraph:
        name = variant_of(wildcards)
        if name not in self._graphs:
            exit_with(f"There is no variant {name}. The variants are {', '.join(self._graphs)}.")
        return self._graphs[name]

    def _job(self, wildcards: Any) -> Job:
        job = self._jobs.get((variant_of(wildcards), wildcards.key))
        if job is None:
            exit_with(f"This config has no job with the key {wildcards.key}: see `--summary`.")
        return job

    def _group(self, wildcards: Any) -> list[Job]:
        return self._graph(wildcards).group(self._job(wildcards))

    def _widest(self, wildcards: Any) -> Job:
        return widest(self._group(wildcards), self._config(variant_of(wildcards)))

    def _config(self, variant: str) -> Config:
        return self._works[variant].plan.config

    @cached_property
    def _gpus(self) -> list[str]:
        device = next(iter(self._works.values())).plan.config.device
        return visible_gpus() if self._snakemake.runs_locally and device != "cpu" else []

    def _threads(self, job: Job, config: Config) -> int:
        """Jobs that can't each have a GPU take all cores: the count is part of the bytes."""
        if not self._snakemake.runs_locally:
            return super()._threads(job, config)
        cores = self._snakemake.cores
        share = cores * processes_here(job, config) // len(self._gpus) if self._gpus else cores
        return config.threads or max(1, share)

    def _megabytes(self, wildcards: Any, attempt: int) -> int:
        """Memory and time double with each retry."""
        name = variant_of(wildcards)
        peak = max(map(self._estimates[name].host_memory_bytes, self._group(wildcards)))
        needed = 1.25 * peak / 1e6
        return math.ceil(needed * self._config(name).slurm.memory_factor * 2 ** (attempt - 1))

    def _minutes(self, wildcards: Any, attempt: int) -> int:
        estimates = self._estimates[variant_of(wildcards)]
        return requested_minutes(self._group(wildcards), estimates, attempt)
