"""Starting Snakemake on the workflow that ships with this package."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from gsqflow.jobs.scripts import workflow_folder

# Not `--configfile`, which would swallow targets and have Snakemake parse the file first.
CONFIG_VARIABLE = "GSQFLOW_CONFIG"


def launch(config: Path, flags: list[str]) -> NoReturn:
    """Become Snakemake, so that signals and the exit code need no passing on."""
    folder = workflow_folder()
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(folder / "Snakefile")]
    command += ["--workflow-profile", str(folder / "profiles" / "default")]
    environment = os.environ | {CONFIG_VARIABLE: str(config.absolute())}
    sys.stdout.flush()
    os.execve(sys.executable, [*command, *_with_shipped_profiles(flags, folder)], environment)


def _with_shipped_profiles(flags: list[str], folder: Path) -> list[str]:
    """Let `--profile slurm` mean ours, unless the current folder has one of that name."""
    words = [
        w
        for flag in flags
        for w in (flag.split("=", 1) if flag.startswith("--profile=") else [flag])
    ]
    for index, name in enumerate(words[1:], 1):
        shipped = folder / "profiles" / name
        if (
            words[index - 1] == "--profile"
            and shipped.is_dir()
            and not (Path(name) / "config.yaml").exists()
        ):
            words[index] = str(shipped)
    return words
