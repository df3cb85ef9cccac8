"""Find the model's matrices and norms among the tensors of the converter's file."""

import torch

from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.gguf.matching import find_places
from gsqflow.pipeline.result_files import PLACES
from gsqflow.pipeline.stages.gguf_base import MatchSettings


@torch.no_grad()
def run(_settings: MatchSettings, io: JobIO) -> Metrics:
    places = find_places(io.model(), io.base_gguf(), io.report)
    places.save(io.folder / PLACES)
    return {"tensors": len(places.tensors), "missing": len(places.missing)}
