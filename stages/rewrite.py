"""Choose an equivalent of the model with padded widths, and prove on text that it is one."""

import math
import shutil

from gsqflow.export.rewritten import write_rewritten
from gsqflow.models.rewrite.checkpoint import RewrittenCheckpoint
from gsqflow.models.rewrite.proof import prove
from gsqflow.models.sources.model_files import carried_files
from gsqflow.planning.graph.result_files import REWRITTEN_MODEL
from gsqflow.planning.graph.rewrite import IS_PROVED, RewriteSettings
from gsqflow.stage_io.io import JobIO, Metrics

LONGEST_WINDOW = 512
MEASURED_TOKENS, PROVED_TOKENS = 2048, 512


def run(settings: RewriteSettings, io: JobIO) -> Metrics:
    windows = io.inputs["tokens"].tokens()[:, :LONGEST_WINDOW]
    count, length = settings.calibration.sequences, windows.shape[1]
    measured = windows[:count][: MEASURED_TOKENS // length]
    held_out = windows[count:][: PROVED_TOKENS // length]

    model, target = io.model(), io.folder / REWRITTEN_MODEL
    write_rewritten(model, settings.widths, measured, target)
    proof = prove(model, io.model(target, RewrittenCheckpoint(target, model)), held_out)
    # `rewritten` takes these from the source, so that a new chat template retrains nothing.
    for path in carried_files(target, io.sources.trust_remote_code):
        path.unlink()
    if not proof.holds:
        shutil.rmtree(target)
    kl = proof.kl if math.isfinite(proof.kl) else None
    return {IS_PROVED: proof.holds, "kl": kl, "most_kl": proof.limit, "tokens": held_out.numel()}
