"""Have llama.cpp's converter write the original model as a 16-bit GGUF file."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.models.shape import dtype_name, read_model_config
from gsqflow.planning.graph.base_file import ConvertSettings
from gsqflow.planning.graph.result_files import BASE_GGUF, PROJECTOR
from gsqflow.stage_io.io import JobIO, Metrics

LAUNCHER = "gsqflow.gguf.converting"
# The converter guesses these from the model's folder, which in the hub's cache is a hash.
GUESSED = ("basename", "finetune", "version", "organization", "size_label")


def run(settings: ConvertSettings, io: JobIO) -> Metrics:
    # The default would keep an FP8 source's own types, which few builds of llama.cpp run.
    kind = "bf16" if dtype_name(read_model_config(io.sources.model)) == "bfloat16" else "f16"
    with TemporaryDirectory(dir=io.folder) as scratch:
        names = {"general.name": settings.name} | {f"general.{key}": None for key in GUESSED}
        (metadata := Path(scratch, "metadata.json")).write_text(json.dumps(names), "utf-8")
        converter = [sys.executable, "-P", "-m", LAUNCHER, str(settings.trust_remote_code)]
        command = [*converter, str(io.sources.converter), str(io.sources.model.absolute())]
        command += ["--outtype", kind, "--metadata", str(metadata)]
        if error := convert([*command, "--outfile", str(io.folder / BASE_GGUF)]):
            raise GsqflowError(
                f"llama.cpp's converter failed: {error}. The job's log has all it said."
            )
        target = io.folder / PROJECTOR
        if settings.projector and (error := convert([*command, "--mmproj", f"--outfile={target}"])):
            target.unlink(missing_ok=True)
            logger.warning("The converter made no vision projector of this model: %s", error)
    return {"bytes": (io.folder / BASE_GGUF).stat().st_size}


def convert(command: list[str]) -> str | None:
    """Return the last line of the converter's complaint, if it has one. The log has all."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    logger.info("%s", done.stderr)
    if not done.returncode:
        return None
    return done.stderr.strip().rpartition("\n")[2].rstrip(".") or f"exit status {done.returncode}"
