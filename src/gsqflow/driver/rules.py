"""What Snakemake's rules are declared from: paths, commands, inputs and resources."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gsqflow.config import variants
from gsqflow.config.schema import Config
from gsqflow.display import exit_with, plain_errors
from gsqflow.driver.snakemake_internals import Snakemake
from gsqflow.jobs.scripts import workflow_folder
from gsqflow.planning.cost.hardware import CLUSTER_THREADS
from gsqflow.planning.graph.job import Job
from gsqflow.store.group_tickets import read_group_ticket
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.tickets import read_ticket

THREADS_PER_GPU = 4
NO_MATCH = "(?!)"
REQUESTED = ("nodes", "gpu", "gpu_model", "gres", "constraint", "slurm_partition", "slurm_account")

InputFunction = Callable[[Any], list[str]]


def _quoted(value: object) -> str:
    """Quote for the shell, and then for Snakemake's formatting of the command."""
    return shlex.quote(str(value)).replace("{", "{{").replace("}", "}}")


PYTHON = f"{_quoted(sys.executable)} -P"


def variant_of(wildcards: Any) -> str:
    return wildcards.get("variant", "")


class Rules:
    """What the Snakefile asks for, as a compute node answers: it knows one job, from its ticket."""

    variant_pattern = variants.NAME
    streaming_keys = NO_MATCH  # a pattern for the keys of the jobs that read from the hub
    file_pattern = NO_MATCH  # one for the real files that are targets, within an output folder

    def __init__(self, snakemake: Snakemake, root: Path, is_sweep: bool) -> None:
        self._snakemake, self._root, self._is_sweep = snakemake, root, is_sweep
        beside = snakemake.folder / "stages"  # which is no folder if the Snakefile is a URL
        self._scripts = beside if beside.is_dir() else workflow_folder() / "stages"
        self._configs: dict[str, Config] = {}

    def path(self, pattern: str) -> str:
        return str(self._layout("{variant}").root / pattern)

    def log(self, pattern: str) -> str:
        """Snakemake deletes a log as its job starts, so it gets a link to the job's own log."""
        return self.path(f".work/logs/{pattern}.log")

    def own_log(self, wildcards: Any) -> str:
        return str(self._layout(variant_of(wildcards)).log(self._job(wildcards)))

    def command(self, stage: str) -> str:
        script = _quoted(self._scripts / f"{stage}.py")
        return (
            f"{PYTHON} -m gsqflow.jobs.client {{log:q}} {{params.own_log:q}} "
            f"{script} --output={self._quoted_output} --key {{wildcards.key}} --threads {{threads}}"
        )

    @property
    def report_command(self) -> str:
        return f"{PYTHON} -m gsqflow.cli report -- {self._quoted_output} >{{log:q}}"

    def threads(self, wildcards: Any) -> int:
        return self._threads(self._widest(wildcards), self._config(variant_of(wildcards)))

    @property
    def resources(self) -> dict[str, Callable[..., Any]]:
        """What a job asks of a cluster, but for memory and time, which only submitting needs."""

        def asking(name: str) -> Callable[[Any], Any]:
            return lambda wildcards: _request(
                self._widest(wildcards), self._config(variant_of(wildcards))
            ).get(name)

        return {name: asking(name) for name in REQUESTED}

    def reads(self, role: str) -> InputFunction:
        """The results that a job reads in one of its stage's roles."""
        return lambda wildcards: []

    def waits_for(self, wildcards: Any) -> list[str]:
        """What else must be done before a job starts."""
        self._snakemake.allow_threads(self.threads(wildcards))
        return []

    def targets(self, wildcards: Any) -> list[str]:
        """The inputs of a rule that only the main process runs."""
        return []

    reported = allocations = file_inputs = report_inputs = targets

    def _job(self, wildcards: Any) -> Job:
        with plain_errors():
            job = read_ticket(self._layout(variant_of(wildcards)), wildcards.key)
        if job is None:
            exit_with(f"Job {wildcards.key} belongs to a config that has been replaced.")
        return job

    def _widest(self, wildcards: Any) -> Job:
        """The job of this one's group that takes the most GPUs and threads."""
        layout = self._layout(variant_of(wildcards))
        group = read_group_ticket(layout, wildcards.key)
        return (group and read_ticket(layout, group.widest)) or self._job(wildcards)

    def _config(self, variant: str) -> Config:
        if variant not in self._configs:
            with plain_errors():
                self._configs[variant] = require_manifest(self._layout(variant)).config
        return self._configs[variant]

    def _threads(self, job: Job, config: Config) -> int:
        """A job's threads on a cluster."""
        return config.threads or max(CLUSTER_THREADS, THREADS_PER_GPU * processes_here(job, config))

    def _layout(self, variant: str) -> Layout:
        return Layout(self._root / variants.FOLDER / variant if self._is_sweep else self._root)

    @property
    def _quoted_output(self) -> str:
        # A variant's name holds nothing that a shell would act on.
        variant = f"/{variants.FOLDER}/{{wildcards.variant}}" if self._is_sweep else ""
        return _quoted(self._root) + variant


def processes_here(job: Job, config: Config) -> int:
    launch = job.launch(config)
    return 1 if launch.ray_address else launch.processes


def widest(group: list[Job], config: Config) -> Job:
    return max(group, key=lambda job: (job.gpus(config), processes_here(job, config)))


def _request(job: Job, config: Config) -> dict[str, Any]:
    slurm = config.slurm
    # Without `nodes`, Slurm may spread a job's GPUs over several, or reject the job.
    request = {"nodes": 1, "slurm_partition": slurm.partition, "slurm_account": slurm.account}
    if not (gpus := job.gpus(config)):
        return request
    request |= {"slurm_partition": slurm.gpu_partition or slurm.partition}
    request |= {"constraint": slurm.constraint}
    if slurm.gres:
        return request | {"gres": f"{slurm.gres}:{gpus}"}
    return request | {"gpu": gpus, "gpu_model": slurm.gpu_model}
