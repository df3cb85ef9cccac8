"""Tokens a second by GGUF type, on one thread of the llama-bench on PATH.

    python benchmarks/type_speed.py MODEL.gguf [TYPE ...] [--repeats N]

MODEL.gguf is a 16-bit file whose rows are whole 256s. Each type gets a copy in which all matrices
are random blocks of that type, since their values don't bear on the speed. It counts CPU
seconds, so that other work on the machine matters little.
"""

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from gsqflow.evaluation import llama_cpp
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.gguf.assembly import FileTensor, GgufFile

PROMPT, GENERATED = 256, 64


def random_blocks(name: str) -> bytes:
    """Draw bytes, and keep the blocks whose scales make them as large as a model's weights."""
    kind = TYPES[name]
    blocks = np.random.default_rng(0).integers(256, size=(8192, kind.size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.number))).max(1)
    return blocks[(largest > 0.02) & (largest < 0.3)].tobytes()


def in_type(file: GgufFile, name: str) -> GgufFile:
    kind, blocks = TYPES[name], random_blocks(name)

    def matrix(shape: list[int]) -> FileTensor:
        size = kind.bytes_for(math.prod(shape))
        repeats = math.ceil(size / len(blocks))
        return FileTensor(kind.number, shape, size, lambda: [(blocks * repeats)[:size]])

    matrices = {key: matrix(each.shape) for key, each in file.tensors.items() if each.shape[1:]}
    return replace(file, tensors={**file.tensors, **matrices})


def cpu_seconds(path: Path, prompt: int, generated: int) -> float:
    before = sum(os.times()[2:4])  # of child processes
    sizes = "-p", prompt, "-n", generated, "-r", 1
    llama_cpp.call("llama-bench", "-m", path, "-t", 1, *sizes, "--no-warmup")
    return sum(os.times()[2:4]) - before


def speeds(path: Path, repeats: int) -> tuple[float, float]:
    """Return the tokens a second of a prompt and of generation, beyond loading and a first one."""
    loading, prompt, generation = (
        min(cpu_seconds(path, *tokens) for _ in range(repeats))
        for tokens in ((0, 1), (PROMPT, 0), (0, 1 + GENERATED))
    )
    return PROMPT / (prompt - loading), GENERATED / (generation - loading)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("types", nargs="*", default=TRAINABLE)
    parser.add_argument("--repeats", type=int, default=1, help="Take the quickest of so many runs.")
    arguments = parser.parse_args()
    file = GgufFile.open(arguments.model)
    print("| Type | Bits | Prompt | Generation |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for name in arguments.types:
            in_type(file, name).write(path := Path(folder, "model.gguf"))
            prompt, generation = speeds(path, arguments.repeats)
            bits = TYPES[name].bits_per_weight
            print(f"| `{name}` | {bits:.2f} | {prompt:.0f} | {generation:.0f} |", flush=True)


if __name__ == "__main__":
    main()
