"""llama.cpp's own programs, from PATH and on one thread. What they make is kept, and made once."""

import json
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

LENGTH, SCORED_WINDOWS, IMPORTANCE_WINDOWS = 512, 16, 128


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout + done.stderr


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def timed(result: Path, *command: object) -> float:
    """Run a command that makes `result`, and return its seconds."""

    def run() -> float:
        started = time.monotonic()
        call(*command)
        return time.monotonic() - started

    return float(remembered(result.with_suffix(".seconds"), run))


def _reading(model: Path, text: Path, windows: int) -> list[object]:
    return ["-m", model, "-f", text, "-c", LENGTH, "-b", LENGTH, "--chunks", windows, "-t", 1]


def quantize(original: Path, text: Path, target: Path, kind: str, flags: Sequence[str]) -> float:
    """Quantize with an importance matrix from `text`. Return the seconds of both steps."""
    matrix = original.with_name("importance.gguf")
    reading = _reading(original, text, IMPORTANCE_WINDOWS)
    measuring = timed(matrix, "llama-imatrix", *reading, "--no-ppl", "-o", matrix)
    command = "llama-quantize", "--imatrix", matrix, *flags, original, target, kind, 1
    return measuring + timed(target, *command)


def divergence(original: Path, model: Path, text: Path) -> float:
    """Return the mean KL from `original` to `model`, on the second halves of windows of `text`."""
    logits = original.with_name(f"{text.stem}.logits")
    base = "--kl-divergence-base", logits
    timed(logits, "llama-perplexity", *_reading(original, text, SCORED_WINDOWS), *base)
    reading = _reading(model, text, SCORED_WINDOWS)
    printed = call("llama-perplexity", *reading, *base, "--kl-divergence")
    return float(re.findall(r"Mean\s+KLD:\s+(-?[\d.]+)", printed)[-1])


def answer(model: Path, question: str) -> str:
    """Return the likeliest answer, asked through the file's own chat template."""
    chat = "--jinja", "--conversation", "--single-turn", "--no-display-prompt", "-p", question
    command = ["llama-completion", "-m", model, "-t", 1, "--temp", 0, "-n", 400, *chat]
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    return done.stdout.strip()
