"""Whether the GGUF export will load and chat as the model does, known before the first layer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.engine_check import check_in_llama_cpp
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.names import BASE_ROUTE, architecture_of
from gsqflow.gguf.writer import unquantized_file
from gsqflow.models.block_model import BlockModel


def check_base_file(path: Path, repaired: GgufFile, model: BlockModel, scratch: Path) -> None:
    """Try the converter's file, or the one to refine. `model` has its weights."""
    checked = check_in_llama_cpp(path, model, scratch, repaired)
    advice = "Use a llama.cpp that knows this family, and a converter of about its age."
    _require(checked, path.name, advice)


def check_own_file(model: BlockModel, scratch: Path) -> None:
    """Try a file of the first layer alone, since our writer treats all layers alike."""
    file = unquantized_file(model, "trial", {}, scratch)
    tensors = {
        name: tensor
        for name, tensor in file.tensors.items()
        if name.startswith("blk.0.") or not name.startswith("blk.")
    }
    trial = replace(file, tensors=tensors).with_values(
        {f"{architecture_of(model.config.model_type)}.block_count": 1}
    )
    trial.write(path := scratch / "trial.gguf")
    checked = check_in_llama_cpp(path, model, scratch, depth=1)
    _require(checked, "a trial file of the first layer", BASE_ROUTE)


def _require(checked: dict[str, Any], subject: str, advice: str) -> None:
    if checked and (problem := checked["llama_cpp"]["problem"]):
        raise GsqflowError(f"The llama.cpp on PATH was given {subject}, and {problem}. {advice}")
