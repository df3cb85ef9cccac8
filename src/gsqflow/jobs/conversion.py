"""Running llama.cpp's converter in a fork of a job."""

import json
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow.errors import GsqflowError
from gsqflow.export.dense import DenseExporter
from gsqflow.export.writer import stored_entry, write_weights
from gsqflow.files import link_tree
from gsqflow.gguf.converting import become_converter
from gsqflow.jobs.protocol import fork
from gsqflow.log import logger
from gsqflow.models.shape import dtype_name, read_model_config
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.planning.graph.base_file import ConvertSettings
from gsqflow.planning.graph.result_files import BASE_GGUF, PROJECTOR
from gsqflow.stage_io.io import JobIO

# The converter guesses these from the model's folder, which in the hub's cache is a hash.
GUESSED = ("basename", "finetune", "version", "organization", "size_label")


def convert_model(settings: ConvertSettings, io: JobIO) -> None:
    """Write the job's model as a 16-bit file into its folder, and any projector beside it."""
    # The default would keep an FP8 source's own types, which few builds of llama.cpp run.
    kind = "bf16" if dtype_name(read_model_config(io.sources.model)) == "bfloat16" else "f16"
    with TemporaryDirectory(dir=io.folder) as scratch:
        names = {"general.name": settings.name} | {f"general.{key}": None for key in GUESSED}
        (metadata := Path(scratch, "metadata.json")).write_text(json.dumps(names), "utf-8")
        model, served = io.sources.model, None
        if io.sources.merges_adapter:  # which the converter would pass over
            DenseExporter().write(io.packed_parts([]), model := Path(scratch, "merged"))
        elif io.sources.is_rewritten:
            served = _write_rewritten(io, model := Path(scratch, "rewritten"))
        convert = partial(_convert_in_a_fork, settings, io, Path(scratch, "log"), served)
        flags = [str(model.absolute()), "--outtype", kind, "--metadata", str(metadata)]
        if error := convert([*flags, *settings.flags, "--outfile", str(io.folder / BASE_GGUF)]):
            raise GsqflowError(
                f"llama.cpp's converter failed: {error}. The job's log has all it said."
            )
        target = io.folder / PROJECTOR
        if settings.projector and (error := convert([*flags, "--mmproj", f"--outfile={target}"])):
            target.unlink(missing_ok=True)
            logger.warning("The converter made no vision projector of this model: %s", error)


def _write_rewritten(io: JobIO, folder: Path) -> Checkpoint | None:
    """Give a converter a folder to read, and return the weights if they are handed to it apart.

    Only the pinned one is known to take them so. Any other needs a copy of the whole model.
    """
    link_tree(io.sources.model, folder)
    weights, is_served = io.model().checkpoint, io.sources.has_pinned_converter
    keys = [] if is_served else weights.stored
    write_weights((stored_entry(key, weights, key) for key in keys), folder)
    return weights if is_served else None


def _convert_in_a_fork(
    settings: ConvertSettings,
    io: JobIO,
    log: Path,
    served: Checkpoint | None,
    arguments: list[str],
) -> str | None:
    """Return the last line of the converter's complaint, if it has one. The job's log has all.

    A fork has torch and transformers imported already, and what the converter changes ends with it.
    """
    script, trust = io.sources.converter, settings.trust_remote_code
    child = fork(partial(become_converter, script, arguments, trust, log, served))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    logger.info("%s", said := log.read_text("utf-8", "replace"))
    if code < 0:
        return f"it was killed by signal {-code}"
    if not code:
        return None
    return said.strip().rpartition("\n")[2].rstrip(".") or f"exit status {code}"
