"""The shapes of a model's stored tensors, without its weights. Free of torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open

from gsqflow.errors import GsqflowError
from gsqflow.models.sources import hub, model_files

ITEM_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4}  # a narrower type is exported in 2 at most


@dataclass(frozen=True)
class Listed:
    shape: list[int]
    item_bytes: int

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


def listed_tensors(model: str, folder: Path) -> Mapping[str, Listed]:
    """Return the tensors by key, or none if they can't be had. A run says why when it needs them.

    Of a hub model that isn't in the cache, this fetches the small files and the weights' headers.
    """
    paths = [folder / name for name in model_files.weight_names(folder)]
    try:
        if paths and all(path.is_file() for path in paths):
            return {key: each for path in paths for key, each in _in_file(path).items()}
        return _on_hub(model, folder) if hub.is_hub_id(model) else {}
    except (GsqflowError, SafetensorError, OSError):
        return {}


def _in_file(path: Path) -> dict[str, Listed]:
    with safe_open(path, "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
        return {key: _listed(each.get_shape(), each.get_dtype()) for key, each in slices.items()}


@cache  # the folder is that of one commit
def _on_hub(model: str, folder: Path) -> dict[str, Listed]:
    hub.download_small_files(model, folder, with_code=False, with_adapter=False)
    with hub.hub_errors("model", model):
        files = huggingface_hub.HfApi().get_safetensors_metadata(model, revision=folder.name)
    return {
        key: _listed(tensor.shape, tensor.dtype)
        for file in files.files_metadata.values()
        for key, tensor in file.tensors.items()
    }


def _listed(shape: list[int], dtype: str) -> Listed:
    return Listed(shape, ITEM_BYTES.get(dtype, 2))
