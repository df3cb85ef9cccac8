"""Make llama-quantize's files of about our file's size, and score them as `evaluate` does ours."""

from pathlib import Path

import torch

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.scoring import score
from gsqflow.evaluation.stock_files import nearest_recipes, quantize
from gsqflow.export.declarations import GGUF
from gsqflow.gguf.header import read_header
from gsqflow.log import logger
from gsqflow.planning.graph.baseline import IMPORTANCE, OriginalSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: OriginalSettings, io: JobIO) -> Metrics:
    size = io.inputs["export"].metrics[GGUF.name]["model_bytes"]
    matrix = io.inputs["imatrix"].folder / IMPORTANCE
    windows, files = io.inputs["tokens"].tokens(), []
    with io.original_gguf(settings.name) as original:
        recipes = nearest_recipes(original, matrix, size)
        for number, recipe in enumerate(recipes):
            io.report(number, len(recipes))
            path = io.folder / recipe.file_name
            # The lowest mixes refuse a model of which the text didn't reach every tensor.
            try:
                quantize(original, matrix, recipe, path, torch.get_num_threads())
                scores = score(
                    io.exported_model(GGUF, path),
                    io.model(),
                    windows,
                    lambda *_: None,
                    scored=io.inputs["tokens"].scored(),
                )
            except GsqflowError as error:
                logger.warning("The baseline leaves out %s. %s", recipe.name, error)
                path.unlink(missing_ok=True)
                continue
            scores["unscored"] = unscored_tensors(path, original, io)
            described = {"name": recipe.name, "arguments": [*recipe.flags, recipe.mix]}
            files.append(described | {"file": path.name, "bytes": path.stat().st_size} | scores)
    if not files:
        raise GsqflowError("llama-quantize made no file that could be scored: see the warnings.")
    return {"files": keep_nearest(files, size, io)}


def unscored_tensors(stock: Path, original: Path, io: JobIO) -> list[str]:
    """Return the tensors that were quantized, and have no known place among the model's weights."""
    if not io.places:
        return []
    before, after = (read_header(path).tensors for path in (original, stock))
    changed = (
        name for name, tensor in after.items() if tensor.type_number != before[name].type_number
    )
    return [name for name in changed if name not in io.places.tensors]


def keep_nearest(files: list[Metrics], size: int, io: JobIO) -> list[Metrics]:
    """Delete all but the best file that is no larger than ours, and the next larger one."""
    fitting = sorted((file for file in files if file["bytes"] <= size), key=lambda f: f["kl"])
    larger = sorted((file for file in files if file["bytes"] > size), key=lambda f: f["bytes"])
    for file in (*fitting[1:], *larger[1:]):
        (io.folder / file["file"]).unlink()
        file["file"] = None
    return sorted(files, key=lambda file: file["bytes"])
