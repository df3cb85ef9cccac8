"""Gumbel-Softmax Quantization of language models as a pipeline of files."""

TYPE_CHECKING = False  # every job imports this package first, so it imports nothing
if TYPE_CHECKING:
    from os import PathLike

    from gsqflow.api import Run


def open_run(path: "str | PathLike[str]") -> "Run":
    """Open a run's results, given its output folder or its config file."""
    from pathlib import Path

    from gsqflow.api import Run
    from gsqflow.store.output import look_at

    return Run(look_at(Path(path)))
