"""Take the last stage of training as the model that is quantized."""

from gsqflow.files import link_tree
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.pipeline.result_files import STAGE_MODEL, TRAINED_MODEL
from gsqflow.pipeline.settings import Settings


def run(_: Settings, io: JobIO) -> Metrics:
    link_tree(io.inputs["train"].folder / STAGE_MODEL, io.folder / TRAINED_MODEL)
    return {}
