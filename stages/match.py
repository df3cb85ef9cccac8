"""Find the model's matrices and norms among the tensors of the converter's file."""

from gsqflow.planning.graph.base_file import MatchSettings
from gsqflow.planning.graph.result_files import PLACES
from gsqflow.stage_io.io import JobIO, Metrics


def run(_settings: MatchSettings, io: JobIO) -> Metrics:
    places = io.find_places()
    places.save(io.folder / PLACES)
    return {"tensors": len(places.tensors), "missing": len(places.missing)}
