"""Find the model's matrices and norms among the tensors of the converter's file."""

import torch

from gsqflow.gguf.matching import find_places
from gsqflow.planning.graph.base_file import MatchSettings
from gsqflow.planning.graph.result_files import PLACES
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(_settings: MatchSettings, io: JobIO) -> Metrics:
    places = find_places(io.model(), io.base_gguf(), io.report)
    places.save(io.folder / PLACES)
    return {"tensors": len(places.tensors), "missing": len(places.missing)}
