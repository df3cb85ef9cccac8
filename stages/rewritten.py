"""Take the rewritten model as the one that is quantized, if it is proved."""

import shutil

from gsqflow.errors import GsqflowError
from gsqflow.files import link_tree
from gsqflow.log import logger
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.model_files import MODEL_CARD, carried_files, matching
from gsqflow.planning.graph.result_files import REWRITTEN_MODEL
from gsqflow.planning.graph.rewrite import IS_PROVED, RewrittenSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: RewrittenSettings, io: JobIO) -> Metrics:
    rewrite = io.inputs["rewrite"]
    if not rewrite.metrics[IS_PROVED]:
        kl, limit = rewrite.metrics["kl"], rewrite.metrics["most_kl"]
        fault = "doesn't run" if kl is None else f"is at a KL of {kl:.2g}, where {limit:.2g} passes"
        if settings.is_needed:
            raise GsqflowError(
                f"This run needs padded widths, but the rewritten model {fault}. Set `rewrite: "
                "false`, with which `gsqflow plan` gives the least size of the model as it is."
            )
        logger.warning("The rewritten model %s, so the model is quantized as it is.", fault)
        return {IS_PROVED: False}

    source, target = io.sources.model, io.folder / REWRITTEN_MODEL
    link_tree(rewrite.folder / REWRITTEN_MODEL, target)
    # The converter reads the card.
    for path in (
        *carried_files(source, settings.trust_remote_code),
        *matching(source, [MODEL_CARD]),
    ):
        (copy := target / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    # transformers goes by the model's type in choosing a tokenizer's class, which may split text
    # otherwise than tokenizer.json says.
    if read_model_config(target)["model_type"] != read_model_config(source)["model_type"]:
        io.tokenizer().backend_tokenizer.save(str(target / "tokenizer.json"))
    return {IS_PROVED: True}
