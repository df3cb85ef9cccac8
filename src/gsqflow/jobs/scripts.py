"""Where the workflow that ships with this package lies."""

from pathlib import Path


def workflow_folder() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "workflow"
    return installed if (installed / "Snakefile").exists() else package.parents[1]
