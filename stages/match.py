"""Find the model's matrices and norms among the tensors of the converter's file, and try it."""

from gsqflow.gguf.repair import repaired
from gsqflow.models.preflight import check_replay
from gsqflow.planning.graph.base_file import MatchSettings
from gsqflow.planning.graph.result_files import PLACES
from gsqflow.stage_io.gguf_check import check_base_file
from gsqflow.stage_io.io import JobIO, Metrics


def run(_settings: MatchSettings, io: JobIO) -> Metrics:
    places, model, path = io.find_places(), io.model(), io.base_gguf()
    file = repaired(path, model)
    try:
        check_base_file(path, file, model, io.folder)
    except Exception:
        check_replay(model)  # a model that can't be run here is no fault of the file
        raise
    places.file_bytes = file.normalized().with_file_type(0).size
    places.save(io.folder / PLACES)
    return {"tensors": len(places.tensors), "missing": len(places.missing)}
