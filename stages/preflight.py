"""Prove that the model can be quantized block by block, before anything costly starts."""

from gsqflow.models.preflight import check_replay, check_structure
from gsqflow.models.tokenizer import load_tokenizer
from gsqflow.runner.context import Context, Figures


def run(job: Context) -> Figures:
    model = job.model()
    group_sizes = {int(layer): size for layer, size in job.settings["group_sizes"].items()}
    check_structure(model, group_sizes)
    load_tokenizer(model.folder)
    return {"replay_error": check_replay(model)}
