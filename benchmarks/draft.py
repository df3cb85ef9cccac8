"""Race `gsqflow quantize` against llama-imatrix and llama-quantize. Exits 1 on a miss.

It needs llama.cpp's programs on PATH, and for a fair race ones built for this processor. Every
program gets one thread, and is judged by the CPU time of all its processes. All results stay in
FOLDER, and a second call goes on from them.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import stock_tool
from huggingface_hub import snapshot_download
from training import report
from versus_stock import Bench, Row, write_texts

from gsqflow import display
from gsqflow.report.baseline import chart

MODELS = {"granite": "ibm-granite/granite-4.0-350m", "smol": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
# At the size of each stock file, the most that our time and our KL may be of stock's.
TARGETS = {
    "granite": {"IQ2_M": (2 / 3, 0.4), "IQ3_XXS": (2 / 3, 0.4), "Q4_K_M": (2 / 3, 0.7)},
    "smol": {"Q3_K_M": (1.0, 0.6)},
}
FURTHER_SIZE = 0.7  # the most that it may take of the time of a list's first size
Checks = dict[str, bool]


class Race(Bench):
    def quantize(self, name: str, sizes: list[int]) -> float:
        """Return the CPU seconds of the whole command, from the model's files to the release."""
        output, text = self.folder / name, json.dumps({"source": str(self.calibration)})
        command = [Path(sys.executable).with_name("gsqflow"), "quantize", self.model]
        command += [word for size in sizes for word in ("--size", str(size))]
        command += ["--output", output, "--config", "threads=1", "device=cpu"]
        command += [f"data={text}", f"eval={text}"]
        return stock_tool.timed(output, partial(subprocess.run, command, check=True))

    def at_size_of(self, kind: str) -> tuple[Row, Row]:
        """Return stock's file of this kind, and our draft of its size."""
        stock = self.scored(self.stock(kind, kind), "code")
        seconds = self.quantize(f"as-{kind}", [stock["bytes"]])
        path = self.folder / f"as-{kind}/model.gguf"
        return stock, self.scored({"name": "gsqflow", "path": path, "seconds": seconds}, "code")


def against_stock(kind: str, stock: Row, ours: Row, most_time: float, most_kl: float) -> Checks:
    time, kl, code = (ours[key] / stock[key] for key in ("seconds", "wikitext", "code"))
    return {
        f"At {kind}'s size, our file is no larger": ours["bytes"] <= stock["bytes"],
        f"It takes at most {most_time:.2f} of {kind}'s time: {time:.2f}": time <= most_time,
        f"Its KL is at most {most_kl} of {kind}'s: {kl:.2f}": kl <= most_kl,
        f"On code it is no higher than {kind}'s: {code:.2f}": code <= 1,
    }


def as_list(race: Race, pairs: list[tuple[Row, Row]]) -> Checks:
    """Make all sizes in one run, and compare what the further ones add with the first alone."""
    whole = race.quantize("list", [stock["bytes"] for stock, _ in pairs])
    first = pairs[0][1]["seconds"]
    further = (whole - first) / (len(pairs) - 1) / first
    target = f"A further size takes at most {FURTHER_SIZE} of the first's time: {further:.2f}"
    return {target: further <= FURTHER_SIZE}


def draw(pairs: dict[str, tuple[Row, Row]], path: Path) -> None:
    stock, ours = (
        [
            {"name": kind, "bytes": row["bytes"], "kl": row["wikitext"]}
            for kind, row in zip(pairs, rows, strict=True)
        ]
        for rows in zip(*pairs.values(), strict=True)
    )
    path.write_bytes(chart(ours, stock, "svg"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("calibration", "wikitext", "folder"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    texts = write_texts(options.calibration, options.wikitext, options.folder)

    table = display.table("model", "tool", "bytes", "KL on WikiText-2", "on code", "CPU seconds")
    checks: Checks = {}
    for name in options.only:
        race = Race(MODELS[name], options.folder / name, options.calibration, texts)
        race.folder.mkdir(exist_ok=True)
        snapshot_download(race.model, allow_patterns="*.safetensors")  # before any clock runs
        pairs = []
        for kind, targets in TARGETS[name].items():
            pairs.append(race.at_size_of(kind))
            checks |= against_stock(kind, *pairs[-1], *targets)
        if len(pairs) > 1:
            checks |= as_list(race, pairs)
            draw(dict(zip(TARGETS[name], pairs, strict=True)), race.folder / "kl-against-bytes.svg")
        for row in (row for pair in pairs for row in pair):
            scores = f"{row['wikitext']:.4f}", f"{row['code']:.4f}"
            table.add_row(name, row["name"], f"{row['bytes']:,}", *scores, f"{row['seconds']:.0f}")
    display.console().print(table)
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
