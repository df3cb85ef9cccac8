"""Scoring the published model beside the export that is to replace it."""

from collections.abc import Callable

from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.finish import EXPORT
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.result_files import TOKENS
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.store.contest import rival_in
from gsqflow.store.publishing import CONTEST
from gsqflow.store.results import Results
from gsqflow.tensor_files import load_tensors
from gsqflow.text.splits import unseen_windows
from gsqflow.text.windows import Window


def contest(io: JobIO, scoring: Callable[..., Metrics], exported: BlockModel, kl: float) -> Metrics:
    """Return both models' KL on the same windows, if the export has a rival.

    `scoring` gave the export its `kl`. The rival's own score won't do, since each effort has its
    own windows and precision.
    """
    if not (rival := rival_in(io.results.layout)):
        return {}
    text, kind, job = io.inputs["tokens"], next(iter(io.exports())), rival.jobs[EXPORT.name]
    windows, scored = text.tokens(), text.scored()
    rows = _unseen_rows(list(map(Window, windows.cpu().numpy())), rival, io.results)

    def kl_of(model: BlockModel) -> float:
        mask = None if scored is None else scored[rows]
        return scoring(model, windows=windows[rows], scored=mask)["kl"]

    path = io.results.require(job, verify=False)[0] / kind.path
    # Each run rewrites the model on its own text, and a file leaves some weights to that model.
    opened = io.model_with_extras(path) if rival.spec.rewriting else io.exported_model(kind, path)
    return {
        CONTEST: {
            "rival": job.key,
            "rival_effort": rival.config.effort,
            "rival_kl": kl_of(opened),
            "kl": kl if len(rows) == len(windows) else kl_of(exported),
            "windows": len(rows),
        }
    }


def _unseen_rows(windows: list[Window], rival: Plan, results: Results) -> list[int]:
    """Leave out what the rival was calibrated on, which would flatter it, unless that is all."""
    unseen = windows
    if calibration := results.find(rival.jobs["tokens/calibration"]):
        seen = load_tensors(calibration[0] / TOKENS)["tokens"].numpy()
        unseen = list(unseen_windows(windows, len(windows[0].tokens), seen, consecutive=False))
    return [windows.index(window) for window in unseen or windows]
