"""Where each export format goes. Free of torch."""

from collections.abc import Collection

EXPORT_FOLDERS = {"hf": "model", "dense": "model-dense"}
GGUF_FILE = "model.gguf"
# Of the formats that a run exports, the first here gives the run's scores and runs its tasks.
EXPORT_PATHS = {"hf": EXPORT_FOLDERS["hf"], "gguf": GGUF_FILE} | EXPORT_FOLDERS


def export_paths(formats: Collection[str]) -> dict[str, str]:
    return {name: path for name, path in EXPORT_PATHS.items() if name in formats}
