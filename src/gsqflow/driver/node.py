"""The rules as a compute node sees them: it runs one job, which it knows from its ticket."""

from pathlib import Path
from typing import Any

from gsqflow.config.schema import Config
from gsqflow.display import exit_with, plain_errors
from gsqflow.driver.rules import Rules, variant_of
from gsqflow.driver.snakemake_internals import Snakemake
from gsqflow.planning.graph.job import Job
from gsqflow.store.manifest import require_manifest
from gsqflow.store.tickets import read_ticket


class NodeRules(Rules):
    def __init__(self, snakemake: Snakemake, root: Path, is_sweep: bool) -> None:
        super().__init__(snakemake, root, is_sweep)
        self._configs: dict[str, Config] = {}

    def waits_for(self, wildcards: Any) -> list[str]:
        self._snakemake.allow_threads(self.threads(wildcards))
        return []

    def _job(self, wildcards: Any) -> Job:
        with plain_errors():
            job = read_ticket(self._layout(variant_of(wildcards)), wildcards.key)
        if job is None:
            exit_with(f"Job {wildcards.key} belongs to a config that has been replaced.")
        return job

    def _config(self, variant: str) -> Config:
        if variant not in self._configs:
            with plain_errors():
                self._configs[variant] = require_manifest(self._layout(variant)).config
        return self._configs[variant]
