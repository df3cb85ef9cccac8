"""Keep of the converter's file only what the model itself doesn't hold."""

from gsqflow.files import link_or_copy
from gsqflow.gguf.trimmed import trimmed
from gsqflow.planning.graph.result_files import PLACES, PROJECTOR, TRIMMED_GGUF
from gsqflow.planning.graph.settings import Settings
from gsqflow.stage_io.io import JobIO, Metrics


def run(_settings: Settings, io: JobIO) -> Metrics:
    assert io.places
    io.places.save(io.folder / PLACES)
    trimmed(io.base_gguf(), io.places).write(path := io.folder / TRIMMED_GGUF)
    if PROJECTOR in (convert := io.inputs["convert"]).record.files:
        link_or_copy(convert.folder / PROJECTOR, io.folder / PROJECTOR)
    return {"bytes": path.stat().st_size}
