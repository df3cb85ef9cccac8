"""What each export is, as planning and the report need to know it. Free of torch.

To add one, declare it here, give it an `Exporter` in exporters.py, and list its name in the config.
"""

from collections.abc import Collection

from gsqflow.gguf.names import BASE_ROUTE


class Export:
    name: str  # in the config's `export`
    path: str  # in the output folder
    title: str  # as the summary calls it
    is_folder = True
    is_quantized = True  # if not, it is as large as the original, and is never released
    hub_tags: tuple[str, ...] = ()
    engine: str | None = None  # the program that runs it, unless that is transformers
    command: str = ""  # which runs `{path}` in that engine
    other_route: str = ""  # what to do about a model that its exporter refuses


class CompressedTensors(Export):
    name, path, title = "hf", "model", "The model"


class Gguf(Export):
    name, path, title = "gguf", "model.gguf", "The GGUF file"
    is_folder = False
    hub_tags = ("gguf", "llama.cpp", "ollama")
    engine, command = "llama.cpp", "llama-server --model {path}"
    other_route = BASE_ROUTE


class Dense(Export):
    name, path, title = "dense", "model-dense", "A dequantized copy"
    is_quantized = False


HF, GGUF, DENSE = CompressedTensors(), Gguf(), Dense()
# Of those that a run writes, the first here gives the run's scores and runs its tasks.
EXPORTS: dict[str, Export] = {export.name: export for export in (HF, GGUF, DENSE)}


def exports_of(names: Collection[str]) -> list[Export]:
    return [export for export in EXPORTS.values() if export.name in names]
