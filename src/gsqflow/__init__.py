"""Gumbel-Softmax Quantization of language models as a pipeline of files."""

TYPE_CHECKING = False  # every job imports this package first, so it imports nothing
if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike
    from typing import Any

    from gsqflow.api import Run


def snakefile() -> str:
    """Return the path of the workflow's Snakefile, for a `module` in a Snakefile of your own."""
    from gsqflow.jobs.scripts import workflow_folder

    return str(workflow_folder() / "Snakefile")


def plan(
    config: "str | PathLike[str] | Mapping[str, Any]", variant: str | None = None
) -> "dict[str, Any]":
    """Return what `gsqflow plan --json` prints, for a config's file or its keys and values."""
    from gsqflow.commands import from_python

    return from_python.plan(config, variant)


def run(config: "str | PathLike[str] | Mapping[str, Any]") -> "Run | dict[str, Run]":
    """Run a config or go on with it, and return the opened run, or a sweep's by their names.

    A run that fails raises GsqflowError.
    """
    from gsqflow.commands import from_python

    sweep = from_python.run(config)
    runs = {name: open_run(each.output_folder) for name, each in sweep.configs.items()}
    return runs if sweep.has_variants else runs[""]


def open_run(path: "str | PathLike[str]", variant: str | None = None) -> "Run":
    """Open a run's results, given its output folder or its config file, and a sweep's variant."""
    from pathlib import Path

    from gsqflow.api import Run
    from gsqflow.store.output import look_at

    return Run(look_at(Path(path), variant=variant))


def load(
    path: "str | PathLike[str]",
    dtype: "Any" = None,
    trust_remote_code: bool = False,
    **options: "Any",
) -> "Any":
    """Load an export as a transformers model, with dequantized weights or binary factors.

    `path` is a model folder, an output folder or a hub id. `options`, such as `device_map`, go
    to `from_pretrained`.
    """
    from os import fspath

    from gsqflow.export.loading import load_model

    return load_model(fspath(path), dtype, trust_remote_code, **options)
