"""Take the last stage of training as the model that is quantized."""

import shutil

from gsqflow.files import link_tree
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.sources import INERT_FILES, carried_files, matching
from gsqflow.pipeline.result_files import STAGE_MODEL, TRAINED_MODEL
from gsqflow.pipeline.stages.train import TrainedSettings


def run(_: TrainedSettings, io: JobIO) -> Metrics:
    source, target = io.sources.model, io.folder / TRAINED_MODEL
    link_tree(io.inputs["train"].folder / STAGE_MODEL, target, leave_out=INERT_FILES)
    # These come from the source as it is now, so that a new licence needs no new training.
    for path in {*matching(source, INERT_FILES)} & {*carried_files(source, with_code=False)}:
        shutil.copyfile(path, target / path.name)
    return {}
