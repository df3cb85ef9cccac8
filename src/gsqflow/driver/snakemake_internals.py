"""Every use of Snakemake's internals. pyproject.toml bounds the versions that they are tested on.

Snakemake reads the Snakefile before it looks at targets or forcing, ignores a module's `onstart`,
and has no public way to leave staleness to someone else. This file bridges those gaps.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gsqflow.config.yaml_files import number_or_text
from gsqflow.errors import GsqflowError


class Named(NamedTuple):
    """What a part of the command line names."""

    commands: set[str]  # the shell commands of the rules
    files: set[str]


def keeping_text(entry: str) -> str:
    """Mark a value such as 007 as text, or Snakemake would make a number of it."""
    key, _, value = entry.partition("=")
    is_altered = re.fullmatch(r"[-+.]?\d[-+.\w]*", value) and number_or_text(value) == value
    return f"{key}=!!str {value}" if is_altered else entry


def parse_config(entries: Sequence[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` entries as Snakemake's `--config` does, once `keeping_text` has."""
    from snakemake import cli  # late, for it takes a second

    values: dict[str, Any] = {}
    for entry in entries:
        try:
            cli.update_config(values, cli.parse_config([keeping_text(entry)]))
        except (ValueError, RecursionError):
            raise GsqflowError(
                f"--config takes KEY=VALUE, as in seed=1 or 'quant={{bits: 2}}'; got {entry!r:.80}."
            ) from None
    return values


class Snakemake:
    """The Snakemake process that is reading our Snakefile."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        # These hold only while the Snakefile is being read.
        self._modifier = workflow.modifier
        self.is_module: bool = not workflow.modifier.is_main_snakefile()
        self.has_other_rules = len(workflow.included_stack) > 1
        self.folder = Path(workflow.current_basedir.get_path_or_uri(secret_free=True))
        # False in a process that Snakemake has started for one job, as on a compute node.
        self.is_main_process: bool = workflow.is_main_process
        self.config_files = list(map(Path, workflow.overwrite_configfiles))
        self.config_values: dict[str, Any] = workflow.config_settings.config  # of `--config`
        output = workflow.output_settings
        self.is_dry_run: bool = output.dryrun
        self.is_verbose = any(
            (output.dryrun, output.verbose, output.printshellcmds, output.debug_dag)
        )

    # Known as the Snakefile is read.

    def is_callers_whole_config(self, config: dict[str, Any]) -> bool:
        """Whether the module was declared with `config: config`."""
        return config is self._modifier.parent_modifier.globals["config"]

    def moves_path(self, path: Path) -> bool:
        """Whether a module's `prefix:` or a storage provider would put an output elsewhere."""
        return self._modifier.modify_path(str(path), property="output") != str(path)

    def keep_config_files_from_jobs(self) -> None:
        self._workflow.config_settings.configfiles = []

    def drop_empty_temporary_folder(self) -> None:
        """Snakemake makes one as it starts, which a kill would leave behind."""
        with suppress(OSError):
            self._workflow.snakemake_tmp_dir.rmdir()

    def shared_state(self) -> dict[Any, Any]:
        """A dictionary that lasts over the `use rule` statements, which each read the Snakefile."""
        return vars(self._workflow).setdefault("gsqflow_state", {})

    def around_dag(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Call `before` when the whole command line is known, and `after` when the DAG is built."""
        build = self._workflow._build_dag

        def build_between() -> None:
            before()
            build()
            after()

        self._workflow._build_dag = build_between

    def filter_terminal(self, keep: Callable[[logging.LogRecord], bool]) -> None:
        """Filter what Snakemake prints from now on. Its log file still gets everything."""
        for handler in self._workflow.logger_manager.logger.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(keep)

    @property
    def wants_dag(self) -> bool:
        """False for `--lint` and `--list`, and while the Snakefile is being read."""
        return self._workflow.dag_settings is not None

    # Known from `before` on.

    @property
    def runs_jobs(self) -> bool:
        """True for a run or a dry run, and false for `--dag`, `--summary` and `--report`."""
        return self._workflow.execution_settings is not None

    @property
    def only_touches(self) -> bool:
        return self._workflow.touch

    @property
    def runs_locally(self) -> bool:
        return self.is_main_process and self._workflow.local_exec

    @property
    def cores(self) -> int:
        # Our profile sets --cores, which keeps Snakemake from reading -j as its alias.
        settings = self._workflow.resource_settings
        return min(filter(None, (settings.cores, settings.nodes)), default=1)

    @property
    def target_files(self) -> set[str]:
        return set(self._workflow.dag.targetfiles)

    @property
    def forced(self) -> Named:
        """What `-R`, `-f` and `-F` name."""
        dag = self._workflow.dag
        return Named({rule.shellcmd for rule in dag.forcerules}, set(dag.forcefiles))

    def keep_forceall_from_module(self, commands: Collection[str]) -> None:
        """In a user's workflow, `-F` is meant for their own rules, and must not retrain layers."""
        settings, dag = self._workflow.dag_settings, self._workflow.dag
        if self.is_module and settings.forceall:
            ours = (rule for rule in dag.forcerules if rule.shellcmd in commands)
            dag.forcerules -= {rule for rule in ours if rule.name not in settings.forcerun}

    def add_target(self, path: str) -> None:
        self._workflow.dag.targetfiles.add(path)

    def force(self, path: str) -> None:
        """Have the job that makes `path` run if it is in the DAG, whatever else is up to date."""
        self._workflow.dag.forcefiles.add(path)

    def leave_staleness_to_us(self, commands: Collection[str]) -> None:
        """Let jobs with these commands run only when a job that they wait for does.

        File times, forcing and the `--rerun-triggers` of a user's workflow then don't count.
        """
        dag = self._workflow.dag
        allowed = dag.rules_allowed_for_needrun or {rule.name for rule in self._workflow.rules}
        ours = {rule.name for rule in self._workflow.rules if rule.shellcmd in commands}
        dag.rules_allowed_for_needrun = set(allowed) - ours

    def require_files_in(self, root: Path) -> None:
        """Have `result_file` fail on a missing file, where Snakemake would create an empty log."""
        from snakemake.exceptions import WorkflowError

        dag, handle_log = self._workflow.dag, self._workflow.dag.handle_log

        async def handle_log_or_file(job: Any) -> None:
            if not (job.is_norun and job.log and Path(job.log[0]).is_relative_to(root)):
                await handle_log(job)
            elif not Path(job.log[0]).exists() and not self.only_touches:
                raise WorkflowError(f"With this config, the job makes no {job.log[0]}.")

        dag.handle_log = handle_log_or_file

    def allow_threads(self, threads: int) -> None:
        """Or Snakemake would cut a job's threads down to this machine's cores."""
        resources = self._workflow.global_resources
        resources["_cores"] = max(resources["_cores"].value or 1, threads)

    def around_jobs(self, start: Callable[[], None], end: Callable[[bool], bool]) -> None:
        """Add to `onstart`, `onsuccess` and `onerror`.

        `end` is told whether the jobs went well, and fails the run by returning False.
        """
        workflow = self._workflow
        onstart, onsuccess, onerror = workflow._onstart, workflow._onsuccess, workflow._onerror

        def started(log: Any) -> None:
            onstart(log)
            start()

        def succeeded(log: Any) -> None:
            if not end(True):
                onerror(log)
                raise SystemExit(1)
            onsuccess(log)

        def failed(log: Any) -> None:
            end(False)
            onerror(log)

        workflow._onstart, workflow._onsuccess, workflow._onerror = started, succeeded, failed

    # Known from `after` on.

    @property
    def has_nothing_to_do(self) -> bool:
        return not len(self._workflow.dag)

    def outputs_to_make(self) -> set[str]:
        return {str(path) for job in self._workflow.dag.needrun_jobs() for path in job.output}

    def keep_temporary(self, paths: Iterable[str]) -> None:
        """Spare these `temp` outputs, as Snakemake spares its targets."""
        self._workflow.dag.targetfiles.update(paths)
        self._workflow.dag._derived_targetfiles = None

    def drop_default_rate_limit(self) -> None:
        """Under a limit, each finished job leaves a timer that fires for as long as jobs wait."""
        limit = self._workflow.scheduling_settings.max_jobs_per_timespan
        if limit and (limit.max_jobs, limit.timespan) == (100, 1):
            self._workflow.scheduler.job_rate_limiter = None
