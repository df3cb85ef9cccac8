"""Quantize Gemma 4's embedding by layer, for the least error in its own rows."""

from gsqflow.config.schema import PER_LAYER
from gsqflow.planning.graph.tables import TableSettings
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.quantize_table import pack_table


def run(settings: TableSettings, io: JobIO) -> Metrics:
    return pack_table(PER_LAYER, None, settings, io)
