"""Make llama-quantize's files of about our file's size, and score them as `evaluate` does ours."""

import torch

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.stock_files import nearest_recipes, quantize
from gsqflow.export.declarations import GGUF
from gsqflow.log import logger
from gsqflow.planning.graph.baseline import IMPORTANCE, OriginalSettings
from gsqflow.stage_io.file_scores import score_file
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: OriginalSettings, io: JobIO) -> Metrics:
    size = io.inputs["export"].metrics[GGUF.name]["model_bytes"]
    matrix = io.inputs["imatrix"].folder / IMPORTANCE
    files = []
    with io.original_gguf(settings.name) as original:
        recipes = nearest_recipes(original, matrix, size)
        for number, recipe in enumerate(recipes):
            io.report(number, len(recipes))
            path = io.folder / recipe.file_name
            # The lowest mixes refuse a model of which the text didn't reach every tensor.
            try:
                quantize(original, matrix, recipe, path, torch.get_num_threads())
                scores = score_file(path, io, lambda *_: None)
            except GsqflowError as error:
                logger.warning("The baseline leaves out %s. %s", recipe.name, error)
                path.unlink(missing_ok=True)
                continue
            described = {"name": recipe.name, "arguments": [*recipe.flags, recipe.mix]}
            files.append(described | {"file": path.name} | scores)
    if not files:
        raise GsqflowError("llama-quantize made no file that could be scored: see the warnings.")
    return {"files": keep_nearest(files, size, io)}


def keep_nearest(files: list[Metrics], size: int, io: JobIO) -> list[Metrics]:
    """Delete all but the best file that is no larger than ours, and the next larger one."""
    fitting = sorted((file for file in files if file["bytes"] <= size), key=lambda f: f["kl"])
    larger = sorted((file for file in files if file["bytes"] > size), key=lambda f: f["bytes"])
    for file in (*fitting[1:], *larger[1:]):
        (io.folder / file["file"]).unlink()
        file["file"] = None
    return sorted(files, key=lambda file: file["bytes"])
