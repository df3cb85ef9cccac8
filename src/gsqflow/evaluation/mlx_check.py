"""Running an MLX export in mlx-lm, to see that it computes there what it is scored for here."""

import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from gsqflow import machine
from gsqflow.evaluation.engine_check import TEXT, clamped, divergence, our_log_probabilities
from gsqflow.files import size_on_disk
from gsqflow.log import logger
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.tokenizer import load_tokenizer

PACKAGE = "mlx_lm"
LENGTH = 16  # of the one window, whose second half is compared. MLX is slow on an x86 CPU
MOST_KL = 0.002  # both compute in float32, but mlx-lm rounds some norms' gains as it loads them
MOST_MEMORY = 0.6  # the fraction of the host's that the export may take, since it is held whole
# In a process of its own, so that no fault of MLX's takes the job with it.
SCRIPT = """
import sys, mlx.core as mx, mlx_lm, numpy
folder, target, *tokens = sys.argv[1:]
model, _ = mlx_lm.load(folder)
model.set_dtype(mx.float32)
numpy.save(target, numpy.array(model(mx.array([list(map(int, tokens))]))[0]))
"""


def check_in_mlx_lm(path: Path, model: BlockModel, scratch: Path) -> dict[str, Any]:
    """Compare mlx-lm's logits with those of `model`, which has the export's weights."""
    if not find_spec(PACKAGE) or not _has_backend():
        return {}
    if size_on_disk(path) > MOST_MEMORY * machine.host_memory():
        logger.warning("The export is too large for this machine to check it in mlx-lm.")
        return {}
    length = min(LENGTH, getattr(model.config, "max_position_embeddings", None) or LENGTH)
    tokens = load_tokenizer(model.folder, model.trust_remote_code)(TEXT).input_ids[:length]
    kl = problem = None
    with TemporaryDirectory(dir=scratch) as folder:
        done = _python(SCRIPT, path.absolute(), target := Path(folder, "logits.npy"), *tokens)
        if done.returncode:
            logger.info("%s", done.stderr)
            errors = [line for line in done.stderr.splitlines() if "Error" in line]
            cause = errors[-1] if errors else f"exit status {done.returncode}"
            problem = (
                f"it didn't run: {cause.replace(str(path.absolute()), path.name).rstrip('.:')}"
            )
        else:
            theirs = clamped(torch.from_numpy(np.load(target))[len(tokens) // 2 : -1])
            with model.keeping_tied_table():
                ours = our_log_probabilities(model, torch.tensor(tokens), theirs.shape[1], None)
            if (kl := divergence(ours, theirs)) is None:
                problem = "its logits aren't finite"
            elif kl > MOST_KL:
                problem = f"its logits are at a KL of {kl:.2g} from ours"
    return {PACKAGE: {"kl": kl, "problem": problem, "build": metadata.version(PACKAGE)}}


def _has_backend() -> bool:
    """On Linux, mlx-lm installs without one unless it is asked for as `mlx-lm[cpu]`."""
    return _python("import mlx.core").returncode == 0


def _python(script: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
