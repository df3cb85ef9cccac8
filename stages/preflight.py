"""Prove that the model can be quantized block by block, before anything costly starts."""

from gsqflow.models.preflight import check_replay
from gsqflow.models.structure import check_structure
from gsqflow.models.tokenizer import load_tokenizer
from gsqflow.runner.context import Context, Figures
from gsqflow.store.records import read_record


def run(job: Context) -> Figures:
    model = job.model()
    check_structure(model, job.config, job.spec.model.shape)
    load_tokenizer(model.folder, job.config.trust_remote_code)
    # The replay depends on the model alone, so that of another config stands. One with this
    # very key was set aside by `gsqflow rerun`.
    records = filter(None, map(read_record, job.layout.superseded.glob("preflight-*")))
    earlier = [record for record in records if record.settings["model"] == job.settings["model"]]
    if earlier and all(record.key != job.job.key for record in earlier):
        return earlier[0].figures
    return {"replay_error": check_replay(model)}
