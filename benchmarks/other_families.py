"""A model that needs llama.cpp's converter, at the size of a stock file and beside it.

It needs llama.cpp's programs on PATH. It exits 1 unless our KL is the lower on both texts.
"""

import argparse
import json
import subprocess
import sys
from operator import lt
from pathlib import Path

import stock_tool
from pipeline import usage_by_stage
from versus_stock import write_texts

from gsqflow import display
from gsqflow.evaluation.stock_files import StockRecipe

LENGTH, MB = 256, 10**6
IMPORTANCE_WINDOWS = 32  # of 512, which is as many tokens as 64 of our windows
CODE_WINDOWS = 4


def run_ours(options: argparse.Namespace, size: int | str, *flags: str) -> None:
    text = {"source": str(options.calibration), "sequences": options.windows, "length": LENGTH}
    config = {
        "model": options.model,
        "output": str(options.folder / "ours"),
        "device": "cpu",
        "threads": 1,
        "target_size": size,
        "data": text,
        "probe": {"sequences": 8},
        "gumbel": {"steps": options.steps, "batch": 4},
        "eval": {"source": str(options.evaluation), "windows": 2, "samples": False},
    }
    (path := options.folder / "ours.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "gsqflow.cli", "run", str(path), "--cores", "1", *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("calibration", "evaluation", "folder"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--mix", default="Q3_K_M")
    parser.add_argument("--windows", type=int, default=32, help="of our calibration text")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--scored", type=int, default=8, help="windows of the evaluation text")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    original, stock = options.folder / "original.gguf", options.folder / f"{options.mix}.gguf"
    ours = options.folder / "ours/model.gguf"
    if not original.exists():
        run_ours(options, "1000GB", "--until", "convert")
        original.hardlink_to(options.folder / "ours/convert/base.gguf")
    recipe = StockRecipe(options.mix)
    texts = write_texts(options.calibration, options.evaluation, options.folder)
    stock_seconds = stock_tool.quantize(
        original, texts["importance"], stock, recipe, IMPORTANCE_WINDOWS
    )
    run_ours(options, stock.stat().st_size // MB * MB)
    seconds = sum(job.seconds for jobs in usage_by_stage(ours.parent).values() for job in jobs)

    def scores(path: Path) -> list[float]:
        scored = (options.evaluation, options.scored), (texts["code"], CODE_WINDOWS)
        return [stock_tool.divergence(original, path, *text) for text in scored]

    kls = {path: scores(path) for path in (stock, ours)}
    table = display.table("", "bytes", "KL", "on code", "minutes")
    for name, path, taken in ((options.mix, stock, stock_seconds), ("gsqflow", ours, seconds)):
        figures = (f"{kl:.4f}" for kl in kls[path])
        table.add_row(name, f"{path.stat().st_size:,}", *figures, f"{taken / 60:.0f}")
    display.console().print(table)
    is_closer = all(map(lt, kls[ours], kls[stock]))
    return 0 if is_closer and ours.stat().st_size <= stock.stat().st_size else 1


if __name__ == "__main__":
    sys.exit(main())
