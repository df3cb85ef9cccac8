"""Compare our trained files of granite-4.0-350m with llama-quantize's. Exits 1 on a miss.

It needs llama.cpp's programs on PATH, and gives each one thread. All results stay in FOLDER, and a
second call goes on from them.
"""

import argparse
import hashlib
import json
import random
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import stock_tool
from training import report

import gsqflow
from gsqflow import display
from gsqflow.evaluation.stock_files import StockRecipe

MODEL = "ibm-granite/granite-4.0-350m"
OURS = {"threads": 1, "device": "cpu"}
WINDOWS = {"sequences": 48, "length": 256, "held_out": 4}
MOST_KL = {"IQ2_M": 0.137, "IQ3_XXS": 0.115}  # on WikiText-2, at the size of each of these files
TEXT_CHARACTERS = 400_000  # more than llama-imatrix uses, which tokenizes all that it is given
Row = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    """One model, in a folder of its own."""

    model: str
    folder: Path
    calibration: Path
    texts: dict[str, Path]  # `importance`, and those that are scored
    scored_windows: ClassVar = {"wikitext": 8, "code": 4}

    @property
    def original(self) -> Path:
        if not (path := self.folder / "bf16/model.gguf").exists():
            self.run("bf16", {"quant": {"format": "bf16"}})
        return path

    def stock(self, name: str, kind: str, *flags: str) -> Row:
        path = self.folder / f"stock-{name}.gguf"
        recipe = StockRecipe(kind, flags)
        seconds = stock_tool.quantize(self.original, self.texts["importance"], path, recipe)
        return self.scored({"name": f"llama-quantize {name}", "path": path, "seconds": seconds})

    def ours(self, name: str, changes: dict[str, Any]) -> Row:
        output = self.run(name, changes)
        seconds = gsqflow.open_run(output).jobs()["seconds"].sum()
        row = {"name": f"gsqflow {name}", "path": output / "model.gguf", "seconds": seconds}
        return self.scored(row)

    def run(self, name: str, changes: dict[str, Any], *flags: str) -> Path:
        text, output = {"source": str(self.calibration)}, self.folder / name
        config = {"model": self.model, "output": str(output), "data": text | WINDOWS} | OURS
        config |= {"eval": text | {"windows": 4, "length": 256, "prompts": ["The"]}} | changes
        (path := self.folder / f"{name}.yaml").write_text(json.dumps(config))
        program = Path(sys.executable).with_name("gsqflow")
        subprocess.run([program, "run", path, "--cores", "1", *flags], check=True)
        return output

    def scored(self, row: Row, *texts: str) -> Row:
        path = row["path"]
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for text in ("wikitext", *texts):
            reading = self.texts[text], self.scored_windows[text]
            score = partial(stock_tool.divergence, self.original, path, *reading)
            row[text] = stock_tool.remembered(self.folder / f"{digest}-{text}.score", score)
        print(row, flush=True)
        return row | {"bytes": path.stat().st_size}


def write_texts(calibration: Path, wikitext: Path, folder: Path) -> dict[str, Path]:
    texts = {"importance": folder / "importance.txt", "code": folder / "code.txt"}
    documents = [json.loads(line)["text"] for line in calibration.read_text().splitlines()]
    random.Random(0).shuffle(documents)
    # A stretch from the middle of each of the large modules of Python's own library.
    sources = (path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    code = [each[len(each) // 2 :][:2000] for each in sources if len(each) > 40_000]
    for path, parts in zip(texts.values(), (documents, code), strict=True):
        if not path.exists():
            path.write_text("\n\n".join(parts)[:TEXT_CHARACTERS])
    return texts | {"wikitext": wikitext}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("calibration", "wikitext", "folder"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    texts = write_texts(options.calibration, options.wikitext, options.folder)
    bench = Bench(MODEL, options.folder, options.calibration, texts)

    table = display.table("file", "bytes", "KL on WikiText-2", "on code", "time")
    checks: dict[str, bool] = {}
    for kind, most in MOST_KL.items():
        stock = bench.scored(bench.stock(kind, kind), "code")
        changes = {"target_size": stock["bytes"], "probe": {"sequences": 8}}
        ours = bench.scored(bench.ours(f"as-{kind}", changes), "code")
        checks[f"At {kind}'s size, our file is no larger"] = ours["bytes"] <= stock["bytes"]
        checks[f"Its KL is at most {most}: {ours['wikitext']:.3f}"] = ours["wikitext"] <= most
        for row in (stock, ours):
            scores = f"{row['wikitext']:.4f}", f"{row['code']:.4f}"
            table.add_row(
                row["name"], f"{row['bytes']:,}", *scores, display.duration(row["seconds"])
            )
    display.console().print(table)
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
