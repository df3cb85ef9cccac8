"""The files that llama-quantize makes of a model, as a baseline for ours. Free of torch."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.evaluation import llama_cpp
from gsqflow.formats.table import fitting_type
from gsqflow.gguf.header import read_header
from gsqflow.gguf.names import TABLE_NAMES

IMATRIX, QUANTIZE = "llama-imatrix", "llama-quantize"
# Of two of one size, the first is taken. Q4_0 and its kin have given way to these.
MIXES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "IQ3_S"),
    *("IQ3_M", "IQ4_XS", "IQ4_NL", "Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S"),
    *("Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
# The mixes spend 5.5 bits or more on the head, which in a small model is much of the file.
SMALLER_HEADS = ("q5_k", "q4_k")
MOST_FILES = 3 + len(SMALLER_HEADS)


@dataclass(frozen=True)
class StockRecipe:
    mix: str
    flags: tuple[str, ...] = ()
    head: str | None = None  # the type that the flags give it

    @property
    def name(self) -> str:
        return f"{self.mix}, {self.head.upper()} head" if self.head else self.mix

    @property
    def file_name(self) -> str:
        return f"{self.mix}-{self.head.upper()}-head.gguf" if self.head else f"{self.mix}.gguf"


def check_programs(programs: Sequence[str]) -> None:
    llama_cpp.require(programs, "baseline")
    if QUANTIZE not in programs:
        return
    usage = subprocess.run([QUANTIZE, "--help"], capture_output=True)  # which exits with an error
    if b"--dry-run" not in usage.stdout + usage.stderr:
        raise GsqflowError(f"baseline needs a {QUANTIZE} that has `--dry-run`. Upgrade llama.cpp.")


def importance_matrix(
    original: Path, text: Path, length: int, target: Path, threads: int, *flags: object
) -> None:
    """Run llama-imatrix. It parses special tokens, to read conversations as the model does."""
    files = "-m", original.absolute(), "-f", text.name, "-o", target.absolute()
    reading = "-c", length, "-b", length, "--parse-special", "--no-escape", "--no-ppl"
    llama_cpp.call(IMATRIX, *files, *reading, "-t", threads, *flags, folder=text.parent)


def quantize(original: Path, matrix: Path, recipe: StockRecipe, target: Path, threads: int) -> None:
    """Run llama-quantize beside the matrix, since its file would note the matrix's path."""
    arguments = *recipe.flags, original.absolute(), target.absolute(), recipe.mix, threads
    llama_cpp.call(QUANTIZE, "--imatrix", matrix.name, *arguments, folder=matrix.parent)


def nearest_recipes(original: Path, matrix: Path, size: int) -> list[StockRecipe]:
    """Return the plain mixes on both sides of `size`, and those that a smaller head makes fit.

    The largest mix that fits isn't always the best, so the one before it is tried too.
    """
    header = read_header(original)
    tensors, whole = header.tensors, sum(part.stat().st_size for part in header.parts)
    metadata = whole - sum(tensor.size for tensor in tensors.values())

    def around(*flags: str) -> tuple[list[StockRecipe], list[StockRecipe]]:
        """Return the recipes up to our size and those beyond it, the nearest first."""
        by_size: dict[int, StockRecipe] = {}
        for mix in MIXES:
            recipe = StockRecipe(mix, flags, flags[-1] if flags else None)
            by_size.setdefault(metadata + _tensor_bytes(original, matrix, recipe), recipe)
        ordered = [by_size[planned] for planned in sorted(by_size)]
        fitting = sum(planned <= size for planned in by_size)
        return ordered[:fitting][::-1], ordered[fitting:]

    below, above = around()
    chosen = [*below[:2], *above[:1]]
    # A head that is tied is the embedding.
    flag = "--output-tensor-type" if TABLE_NAMES["head"] in tensors else "--token-embedding-type"
    width = tensors[TABLE_NAMES["embedding"]].shape[-1]
    for head in dict.fromkeys(fitting_type(name, width) for name in SMALLER_HEADS):
        below, above = around(flag, head)
        chosen += (below or above)[:1]
    return chosen


def _tensor_bytes(original: Path, matrix: Path, recipe: StockRecipe) -> int:
    """Return the tensors' size to 5 kB. Some mixes take other types with an importance matrix."""
    arguments = "--dry-run", "--imatrix", matrix, *recipe.flags, original, recipe.mix
    done = llama_cpp.call(QUANTIZE, *arguments)
    stated = re.search(r"quant size\s*=\s*([\d.]+) MiB", done.stdout + done.stderr)
    if not stated:
        raise GsqflowError(f"{QUANTIZE} --dry-run printed no size for {recipe.name}.")
    return round(float(stated[1]) * 2**20)
