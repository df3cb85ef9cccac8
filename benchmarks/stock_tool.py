"""Timing llama.cpp's programs, and scoring in them, on one thread. Results are made once."""

import json
import re
import resource
from collections.abc import Callable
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
    """Call a function that makes `result`, and return the CPU seconds of the programs it runs."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def run() -> float:
        before = used()
        make(*arguments)
        return used() - before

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


def divergence(original: Path, model: Path, text: Path, windows: int = SCORED_WINDOWS) -> float:
    """Return the mean KL from `original` to `model`, on the second halves of windows of `text`."""
    logits = original.with_name(f"{text.stem}.logits")
    sizes = "-c", LENGTH, "-b", LENGTH, "--chunks", windows, "-t", 1
    reading = "-f", text, *sizes, "--kl-divergence-base", logits
    score = partial(llama_cpp.call, "llama-perplexity", *reading)
    timed(logits, score, "-m", original)
    done = score("-m", model, "--kl-divergence")
    return float(re.findall(r"Mean\s+KLD:\s+(-?[\d.]+)", done.stdout + done.stderr)[-1])


def answer(model: Path, question: str) -> str:
    """Return the likeliest answer, asked through the file's own chat template."""
    chat = "--jinja", "--conversation", "--single-turn", "--no-display-prompt", "-p", question
    done = llama_cpp.call("llama-completion", "-m", model, "-t", 1, "--temp", 0, "-n", 400, *chat)
    return done.stdout.strip()
