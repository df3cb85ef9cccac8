"""Where each export goes. Free of torch."""

from collections.abc import Collection

from gsqflow.export.declarations import EXPORTS, GGUF, exports_of

EXPORT_PATHS = {name: export.path for name, export in EXPORTS.items()}
EXPORT_FOLDERS = {name: export.path for name, export in EXPORTS.items() if export.is_folder}
GGUF_FILE = GGUF.path


def export_paths(formats: Collection[str]) -> dict[str, str]:
    return {export.name: export.path for export in exports_of(formats)}
