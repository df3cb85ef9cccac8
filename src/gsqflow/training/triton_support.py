"""Whether a job uses the Triton kernels. They are imported only if it does."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from gsqflow.errors import GsqflowError
from gsqflow.log import logger

OLDEST_GPU = (8, 0)


def uses_triton(setting: str, device: torch.device) -> bool:
    if setting == "plain" or (setting == "auto" and device.type != "cuda"):
        return False
    if (obstacle := triton_obstacle(device)) is None:
        return True
    if setting == "triton":
        raise GsqflowError(f"The config says `cuda.kernels: triton`, but {obstacle}.")
    logger.warning("The slower, plain PyTorch path is used, because %s.", obstacle)
    return False


def triton_obstacle(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton isn't installed"
    if device.type != "cuda":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else "on a CPU it only runs with TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return "the GPU is older than Ampere"
    # Triton builds its launchers itself, for which compute nodes often lack the means.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none"
    includes = (sysconfig.get_path("include", scheme) for scheme in sysconfig.get_scheme_names())
    if not any((Path(folder) / "Python.h").exists() for folder in includes):
        return "Triton needs Python's C headers, which python3-dev has"
    return None
