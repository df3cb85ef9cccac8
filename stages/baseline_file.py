"""Score a GGUF file that the user has named, as `evaluate` scores ours."""

from gsqflow.errors import GsqflowError
from gsqflow.gguf.header import read_header
from gsqflow.log import logger
from gsqflow.planning.graph.baseline import FileSettings
from gsqflow.report.weights import stated_label, type_label
from gsqflow.stage_io.file_scores import score_file
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: FileSettings, io: JobIO) -> Metrics:
    path = io.sources.baseline_files[settings.file]
    header = read_header(path)
    described = {"name": settings.file, "label": stated_label(header) or type_label(header)}
    # A ruined file of another tool must hold up neither our own nor the other files' scores.
    try:
        return described | score_file(path, io, io.report, settings.texts)
    except GsqflowError as error:
        logger.warning("%s has no scores. %s", settings.file, error)
        return described | {"problem": str(error)}
