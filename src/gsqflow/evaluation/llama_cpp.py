"""Finding and running llama.cpp's programs. Free of torch."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.log import logger

LINES_OF_AN_ERROR = 8
# What names the cause, though a backtrace or further complaints follow.
CAUSE = re.compile(r"(?:gguf_init\w*: |error loading model|GGML_ASSERT).*")
# Each of these stands for a flag, and would change the programs' results behind a job's key.
FLAG_VARIABLES = "LLAMA_ARG_"


def require(programs: Iterable[str], needed_by: str) -> None:
    if absent := [program for program in programs if not shutil.which(program)]:
        raise GsqflowError(
            f"{needed_by} needs llama.cpp's {' and '.join(absent)} on PATH. Install llama.cpp, "
            "for instance with `conda install -c conda-forge llama.cpp`."
        )


def build_of(program: str) -> str | None:
    """Name the build that a program on PATH is of, as llama.cpp's releases are named."""
    try:
        stated = re.search(r"version: (\d+) \((\w+)\)", call(program, "--version").stderr)
    except GsqflowError:
        return None
    # The number counts commits, so a build without git's history has none, as conda-forge's.
    if stated and int(stated[1]) > 1:
        return f"b{stated[1]} ({stated[2]})"
    prefix = Path(shutil.which(program) or program).resolve().parents[1]
    packages = (path.name.split("-")[1] for path in prefix.glob("conda-meta/llama.cpp-[0-9]*"))
    return next((f"b{number}" for number in packages), None)


def call(
    program: str, *arguments: object, folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a program in `folder`, to its end. Most print their results to stderr."""
    require([program], "This job")
    # A relative entry of PATH would mean another place in `folder`.
    command = [str(Path(shutil.which(program) or program).absolute()), *map(str, arguments)]
    logger.debug("Running %s", shlex.join(command))
    variables = {k: v for k, v in os.environ.items() if not k.startswith(FLAG_VARIABLES)}
    done = subprocess.run(
        command,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        ending = (done.stderr.strip() or done.stdout.strip()).splitlines()[-LINES_OF_AN_ERROR:]
        ending = CAUSE.findall(done.stderr)[:1] or ending
        raise GsqflowError("\n".join([f"{program} failed with code {done.returncode}:", *ending]))
    return done
