"""Quantize an embedding that isn't tied to the head, for the least error in its own rows."""

from gsqflow.config.schema import EMBEDDING
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.jobs.token_tables import pack_table
from gsqflow.pipeline.stages.token_tables import TableSettings


def run(settings: TableSettings, io: JobIO) -> Metrics:
    return pack_table(EMBEDDING, None, settings, io)
