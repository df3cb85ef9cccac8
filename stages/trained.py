"""Take the last stage of training as the model that is quantized."""

import shutil

from gsqflow.errors import GsqflowError
from gsqflow.files import link_tree
from gsqflow.models.sources.model_files import INERT_FILES, carried_files, matching
from gsqflow.planning.graph.result_files import STAGE_MODEL, TRAINED_MODEL
from gsqflow.planning.graph.train import TrainedSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(_: TrainedSettings, io: JobIO) -> Metrics:
    if not (metrics := io.inputs["train"].metrics).get("is_trained", True):
        raise GsqflowError(
            f"Training never lowered the held-out loss from {metrics['initial_loss']:.4g}, so "
            "there is no trained model. Lower train.rate, or train.validation_steps if it overfits "
            "early. `gsqflow inspect --stage train` shows the losses."
        )
    source, target = io.sources.model, io.folder / TRAINED_MODEL
    link_tree(io.inputs["train"].folder / STAGE_MODEL, target, leave_out=INERT_FILES)
    # These come from the source as it is now, so that a new licence needs no new training.
    for path in {*matching(source, INERT_FILES)} & {*carried_files(source, with_code=False)}:
        shutil.copyfile(path, target / path.name)
    return {}
