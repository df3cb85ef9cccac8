"""Quantize the head, for the least error in the logits. A tied one is the embedding too."""

from gsqflow.config.schema import HEAD
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.jobs.token_tables import pack_table
from gsqflow.pipeline.result_files import STATISTICS
from gsqflow.pipeline.stages.token_tables import TableSettings


def run(settings: TableSettings, io: JobIO) -> Metrics:
    return pack_table(HEAD, io.inputs["hessian"].load(STATISTICS)["hessian"], settings, io)
