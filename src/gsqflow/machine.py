"""What this machine has, found without importing torch."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int


def visible_gpus() -> list[str]:
    """Return the visible GPUs' names, as CUDA_VISIBLE_DEVICES takes them."""
    if VISIBLE in os.environ:
        names = [name.strip() for name in os.environ[VISIBLE].split(",")]
        return [name for name in names if name not in ("", "-1")]
    return [row[1] for row in _gpu_rows()]


def first_gpu() -> Gpu | None:
    """Return the first visible GPU that the driver knows of."""
    for visible in visible_gpus():
        for index, uuid, name, mebibytes in _gpu_rows():
            if visible == index or uuid.startswith(visible):
                # A GPU that shares the host's memory states none of its own.
                return Gpu(name, int(mebibytes) << 20 if mebibytes.isdigit() else host_memory())
    return None


def driver_fault() -> str | None:
    """Return what nvidia-smi says, if it is there and its driver and its library disagree."""
    if VISIBLE in os.environ and not visible_gpus():
        return None
    return next((line for line in _nvidia_smi().splitlines() if "version mismatch" in line), None)


def cores() -> int:
    """Count those that this process may use, as within an allocation."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def cache_folder() -> Path:
    stated = Path(os.environ.get("XDG_CACHE_HOME", ""))
    caches = stated if stated.is_absolute() else Path.home() / ".cache"  # as the standard says
    return caches / "gsqflow"


def _gpu_rows() -> list[list[str]]:
    rows = (line.split(", ") for line in _nvidia_smi().splitlines())
    return [row for row in rows if len(row) == 4]


def _nvidia_smi() -> str:
    fields, form = "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"
    try:
        return subprocess.run(["nvidia-smi", fields, form], capture_output=True, text=True).stdout
    except OSError:
        return ""
