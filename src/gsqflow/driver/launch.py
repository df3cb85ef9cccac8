"""Starting Snakemake on the workflow that ships with this package."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from gsqflow.jobs.scripts import SNAKEMAKE_FOLDER, workflow_folder

# Not `--configfile`, which would swallow targets and have Snakemake parse the file first.
CONFIG_VARIABLE = "GSQFLOW_CONFIG"
_USERS_TMPDIR = "GSQFLOW_TMPDIR"


def launch(config: Path, overrides: Sequence[str], flags: list[str]) -> None:
    """Run Snakemake in this process, so that signals need no passing on. Exit if it fails."""
    from snakemake import cli  # late, for it takes a second

    folder = workflow_folder()
    command = ["snakemake"]
    if overrides:
        command += ["--config", *overrides]
    if not any(flag.startswith("--workflow-profile") for flag in flags):
        command += _as_flags(folder / "profiles" / "default" / "config.yaml")
    command += ["--snakefile", str(folder / "Snakefile"), *_with_shipped_profiles(flags, folder)]
    sys.stdout.flush()
    os.environ[CONFIG_VARIABLE] = str(config.absolute())
    # Until it has read the Snakefile, Snakemake keeps its temporary folder beside its logs.
    with suppress(OSError):
        SNAKEMAKE_FOLDER.mkdir(exist_ok=True)
        os.environ[_USERS_TMPDIR] = os.environ.get("TMPDIR", "")
        os.environ["TMPDIR"] = str(SNAKEMAKE_FOLDER.absolute())
        tempfile.tempdir = None
    sys.argv = command
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code:
            raise


def restore_temporary_folder() -> None:
    if (folder := os.environ.pop(_USERS_TMPDIR, None)) is not None:
        del os.environ["TMPDIR"]
        os.environ.update({"TMPDIR": folder} if folder else {})
        tempfile.tempdir = None


def _as_flags(profile: Path) -> list[str]:
    """Spell out a profile, since Snakemake would open the run by announcing it."""
    flags = ["--workflow-profile", "none"]
    for name, value in yaml.safe_load(profile.read_text()).items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += [f"--{name}", *map(str, values)]
    return flags


def _with_shipped_profiles(flags: list[str], folder: Path) -> list[str]:
    """Let `--profile slurm` mean ours, unless the current folder has one of that name."""
    words = []
    for flag in flags:
        words += flag.split("=", 1) if flag.startswith("--profile=") else [flag]
    for index, name in enumerate(words[1:], 1):
        shipped, users = folder / "profiles" / name, Path(name) / "config.yaml"
        if words[index - 1] == "--profile" and shipped.is_dir() and not users.exists():
            words[index] = str(shipped)
    return words
