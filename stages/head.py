"""Quantize the head, for the least error in the logits. A tied one is the embedding too."""

from gsqflow.config.schema import HEAD
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.planning.graph.tables import TableSettings
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.quantize_table import pack_table


def run(settings: TableSettings, io: JobIO) -> Metrics:
    return pack_table(HEAD, io.inputs["fisher"].load(STATISTICS)["hessian"], settings, io)
