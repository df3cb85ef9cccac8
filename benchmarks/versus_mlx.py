"""Compare our drafts for MLX with mlx-lm's own quantizers. Exits 1 on a miss.

All results stay in FOLDER, and a second call goes on from them. MLX's Linux wheel brings a slow
BLAS, so name a quick one, as in LD_PRELOAD=libopenblas.so.0.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import mlx_peers
import numpy as np
import stock_tool
import torch
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from training import report
from transformers import AutoTokenizer
from versus_stock import OURS, Bench, write_texts

from gsqflow.config.schema import size_name

ROUNDED = ("ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-360M-Instruct")
CALIBRATED = "HuggingFaceTB/SmolLM2-135M-Instruct"
DWQ_RATE = 1e-4


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@dataclass(frozen=True)
class Contest:
    model: str
    folder: Path
    calibration: Path
    texts: dict[str, Path]

    @cached_property
    def original(self) -> Path:
        return Path(snapshot_download(self.model, ignore_patterns=["onnx/*", "runs/*"]))

    def peer(self, name: str, make: Callable[..., None], *arguments: object) -> Path:
        if not (target := self.folder / name).exists():
            self.folder.mkdir(exist_ok=True)
            make(self.original, target, *arguments)
        return target

    def ours(self, sizes: list[int]) -> list[Path]:
        """Make a draft of each size, and return their outputs."""
        text, output = {"source": str(self.calibration)}, self.folder / "ours"
        config = {"model": self.model, "output": str(output), "export": "mlx", "effort": "draft"}
        values = config | OURS | {"target_size": sizes, "data": text, "eval": text}
        (path := self.folder / "ours.yaml").write_text(json.dumps(values))
        command = [sys.executable, "-m", "gsqflow.cli", "run", str(path), "--cores", "1"]
        # torch brings its own BLAS, and crashes on another.
        subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
        return [output / "variants" / size_name(size) for size in sizes]

    def scores(self, folder: Path) -> dict[str, float]:
        name = "-".join(folder.relative_to(self.folder).parts)
        scores = stock_tool.remembered(self.folder / f"{name}.score", partial(self._score, folder))
        print(f"{self.model} {name}: {size_of(folder):,} bytes, {scores}", flush=True)
        return scores

    def _score(self, folder: Path) -> dict[str, float]:
        scores = {}
        for text, (windows, expected) in self._expected.items():
            pairs = zip(expected, mlx_peers.log_probabilities(folder, windows), strict=True)
            scores[text] = float(np.mean([(a.exp() * (a - b)).sum(-1).mean() for a, b in pairs]))
        return scores

    @cached_property
    def _expected(self) -> dict[str, tuple[np.ndarray, list[torch.Tensor]]]:
        tokenizer, found = AutoTokenizer.from_pretrained(self.original), {}
        for text, count in Bench.scored_windows.items():
            tokens = tokenizer(self.texts[text].read_text()[:50_000]).input_ids
            windows = np.array(tokens[: count * stock_tool.LENGTH]).reshape(count, -1)
            found[text] = windows, mlx_peers.log_probabilities(self.original, windows)
        return found


def against_rounding(contest: Contest) -> dict[str, bool]:
    stocks = [contest.peer(f"convert-{bits}", mlx_peers.converted, bits) for bits in (3, 4)]
    checks = {}
    for stock, output in zip(stocks, contest.ours([*map(size_of, stocks)]), strict=True):
        ours, name = output / "model-mlx", f"{contest.model} at the size of {stock.name}"
        checks[f"{name} is no larger"] = size_of(ours) <= size_of(stock)
        theirs = contest.scores(stock)
        for text, kl in contest.scores(ours).items():
            checks[f"{name}, {text}: {kl:.3f} against {theirs[text]:.3f}"] = kl <= theirs[text] / 2
    return checks


def against_calibration(contest: Contest) -> dict[str, bool]:
    stock = contest.peer("convert-3", mlx_peers.converted, 3)
    (output,) = contest.ours([size_of(stock)])
    tokens = load_file(output / "tokens/calibration/tokens.safetensors")["tokens"]
    by_awq = contest.peer("awq", mlx_peers.by_awq, tokens)
    bits_per_weight = 3.5 * size_of(by_awq) / size_of(stock)
    peers = [
        by_awq,
        contest.peer("dynamic", mlx_peers.by_sensitivity, tokens, bits_per_weight),
        contest.peer("awq-and-dwq", mlx_peers.by_dwq, tokens, by_awq, DWQ_RATE),
    ]
    # Their folders are larger than that of plain rounding, so we get the least of their sizes too.
    outputs = contest.ours([size_of(stock), min(map(size_of, peers))])
    theirs, checks = [*map(contest.scores, [stock, *peers])], {}
    _, at_their_size = (contest.scores(each / "model-mlx") for each in outputs)
    for text, kl in at_their_size.items():
        best = min(scores[text] for scores in theirs)
        checks[f"{contest.model}, {text}: {kl:.3f} against {best:.3f} at best"] = kl < best
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("calibration", "wikitext", "folder"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    parser.add_argument("--models", nargs="+", default=[*ROUNDED, CALIBRATED])
    options, checks = parser.parse_args(), dict[str, bool]()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    texts = write_texts(options.calibration, options.wikitext, options.folder)
    for model in options.models:
        contest = Contest(model, options.folder / Path(model).name, options.calibration, texts)
        checks |= against_calibration(contest) if model == CALIBRATED else against_rounding(contest)
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
