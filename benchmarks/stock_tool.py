"""Timing llama.cpp's programs, and scoring in them, on one thread. Results are made once."""

import json
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gsqflow.evaluation import llama_cpp, stock_files

LENGTH, SCORED_WINDOWS, IMPORTANCE_WINDOWS = 512, 16, 128


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def timed(result: Path, make: Callable[..., object], *arguments: object) -> float:
    """Call a function that makes `result`, and return its seconds."""

    def run() -> float:
        started = time.monotonic()
        make(*arguments)
        return time.monotonic() - started

    return float(remembered(result.with_suffix(".seconds"), run))


def quantize(
    original: Path,
    text: Path,
    target: Path,
    recipe: stock_files.StockRecipe,
    windows: int = IMPORTANCE_WINDOWS,
) -> float:
    """Quantize with an importance matrix from `text`. Return the seconds of both steps."""
    matrix = original.with_name(f"{text.stem}.gguf")
    reading = original, text, LENGTH, matrix, 1, "--chunks", windows
    measuring = timed(matrix, stock_files.importance_matrix, *reading)
    return measuring + timed(target, stock_files.quantize, original, matrix, recipe, target, 1)


def divergence(original: Path, model: Path, text: Path) -> float:
    """Return the mean KL from `original` to `model`, on the second halves of windows of `text`."""
    logits = original.with_name(f"{text.stem}.logits")
    sizes = "-c", LENGTH, "-b", LENGTH, "--chunks", SCORED_WINDOWS, "-t", 1
    reading = "-f", text, *sizes, "--kl-divergence-base", logits
    score = partial(llama_cpp.printed, "llama-perplexity", *reading)
    timed(logits, score, "-m", original)
    printed = score("-m", model, "--kl-divergence")
    return float(re.findall(r"Mean\s+KLD:\s+(-?[\d.]+)", printed)[-1])


def answer(model: Path, question: str) -> str:
    """Return the likeliest answer, asked through the file's own chat template."""
    chat = "--jinja", "--conversation", "--single-turn", "--no-display-prompt", "-p", question
    done = llama_cpp.call("llama-completion", "-m", model, "-t", 1, "--temp", 0, "-n", 400, *chat)
    return done.stdout.strip()


@contextmanager
def serving(model: Path, slots: int) -> Iterator[str]:
    """Run llama-server on a free port of loopback, and yield its address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        host, port = free.getsockname()
    place = "--host", host, "--port", port, "--offline"
    command = "llama-server", "-m", model, *place, "--jinja", "-np", slots, "-c", slots * LENGTH
    with (path := model.with_suffix(".log")).open("w") as log:
        server = subprocess.Popen([*map(str, command), "-t", "1"], stdout=log, stderr=log)
    try:
        while b"server is listening" not in path.read_bytes():
            if server.poll() is not None:
                raise RuntimeError(f"llama-server didn't start: see {path}")
            time.sleep(0.5)
        yield f"http://{host}:{port}/v1"
    finally:
        server.terminate()
        server.wait()
