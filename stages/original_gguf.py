"""Convert the user's own model for the baselines, in a run that quantizes a rewritten one."""

from gsqflow.gguf.matching import find_places
from gsqflow.jobs.conversion import convert_model
from gsqflow.planning.graph.base_file import ConvertSettings
from gsqflow.planning.graph.result_files import BASE_GGUF, PLACES
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: ConvertSettings, io: JobIO) -> Metrics:
    convert_model(settings, io)
    path = io.folder / BASE_GGUF
    find_places(io.model(), path, is_converted=True, report=io.report).save(io.folder / PLACES)
    return {"bytes": path.stat().st_size}
