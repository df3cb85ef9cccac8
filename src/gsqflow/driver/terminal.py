"""What of Snakemake's own output reaches the terminal. Its log file has all of it."""

import logging
from collections.abc import Callable

from gsqflow.driver.snakemake_internals import Snakemake


class Terminal:
    def __init__(self, snakemake: Snakemake, is_explained: Callable[[], bool]) -> None:
        """`is_explained` tells whether the run was interrupted, or a job has given its error."""
        self._snakemake, self._is_explained = snakemake, is_explained
        # Whether our progress stands in for Snakemake's account of the run.
        self.is_ours = not (
            snakemake.is_verbose or snakemake.is_dry_run or snakemake.has_other_rules
        )
        snakemake.filter_terminal(self._is_news)

    def _is_news(self, record: logging.LogRecord) -> bool:
        if not (self.is_ours and self._snakemake.wants_dag):
            return True
        if record.levelno < logging.WARNING:
            return False
        return not self._is_explained()  # or Snakemake's errors only repeat it
