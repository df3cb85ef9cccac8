"""Prove that the rewritten model can be quantized and exported as planned, before any layer."""

from gsqflow.planning.graph.preflight import RecheckSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(_settings: RecheckSettings, io: JobIO) -> Metrics:
    model = io.model()
    io.check_plan(model)
    io.rehearse(model)
    return {}
