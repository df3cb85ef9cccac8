"""Have llama.cpp's converter write the model as a 16-bit GGUF file."""

from gsqflow.jobs.conversion import convert_model
from gsqflow.planning.graph.base_file import ConvertSettings
from gsqflow.planning.graph.result_files import BASE_GGUF
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: ConvertSettings, io: JobIO) -> Metrics:
    convert_model(settings, io)
    return {"bytes": (io.folder / BASE_GGUF).stat().st_size}
