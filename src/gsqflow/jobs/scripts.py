"""Where the workflow that ships with this package lies."""

from pathlib import Path

SNAKEMAKE_FOLDER = Path(".snakemake")  # within the folder in which the run and its jobs work


def workflow_folder() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "workflow"
    return installed if (installed / "Snakefile").exists() else package.parents[1]
