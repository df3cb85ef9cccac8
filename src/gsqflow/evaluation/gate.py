"""The gate in front of release/: `evaluate` fails unless the export passes it.

Only a scored export is released or replaces a finished model, and a failed job fails the run.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gsqflow.errors import GsqflowError


def require_releasable(metrics: Mapping[str, Any], target_size: int | None, folder: Path) -> None:
    """Refuse the export in `folder` if its metrics, with those of its check, show a fault."""
    if faults := list(_faults(metrics, target_size)):
        raise GsqflowError(
            f"The export can't be released. {' '.join(faults)} Its files are in {folder}, and all "
            "layers are kept."
        )


def _faults(metrics: Mapping[str, Any], target_size: int | None) -> Iterator[str]:
    if target_size and (size := metrics["model_bytes"]) > target_size:
        yield f"It takes {size:,} bytes, and target_size is {target_size:,}."
    for path, checked in metrics["stock_loader"].items():
        if problem := checked["problem"]:
            yield f"Stock transformers misreads {path}/: {problem}."
    if problem := metrics.get("llama_cpp", {}).get("problem"):
        yield (
            f"It failed its check in llama.cpp: {problem}. If that build is at fault, put another "
            "on PATH and run again."
        )
    if problem := metrics.get("mlx_lm", {}).get("problem"):
        yield (
            f"It failed its check in mlx-lm: {problem}. If that version is at fault, upgrade or "
            "uninstall it and run again."
        )
