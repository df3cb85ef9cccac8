"""The stage that weighs the calibration tokens by what they do to the whole model."""

from collections.abc import Mapping

from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.planning.graph.settings import Calibration, Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.planning.graph.texts import calibration_of


class FisherSettings(Settings):
    calibration: Calibration


FISHER = Stage(
    name="fisher",
    settings=FisherSettings,
    inputs=("tokens",),
    files=(STATISTICS,),
    resumes=True,
)


def fisher_job(tokens: Mapping[str, Job]) -> Job:
    """It goes by the text alone, so that all sizes and recipes share it."""
    settings = FisherSettings(calibration=calibration_of(tokens))
    reads = {"tokens": tokens["calibration"]}
    return make_job(FISHER, settings, reads=reads, after=(tokens["evaluation"],))
