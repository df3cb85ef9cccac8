"""What the calibration text and distillation do for a chat model, at the size of stock's IQ2_M.

It needs llama.cpp's programs on PATH. All results stay in FOLDER, and a second call goes on from
them. Everything runs on one thread, so calls with different `--only` names can run side by side.
Only the distillations of one file must run one after the other, as they share its folder.
Without `--only`, it prints the tables and exits 1 on a miss.
"""

import argparse
import hashlib
import shutil
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from statistics import mean
from typing import Any

import stock_tool
import torch
from torch import Tensor
from training import report
from transformers import AutoModelForCausalLM
from versus_stock import INSTRUCT, Bench, Row, widen, write_texts

import gsqflow
from gsqflow import display
from gsqflow.evaluation.replies import questions
from gsqflow.evaluation.scoring import score
from gsqflow.evaluation.stock_files import StockRecipe
from gsqflow.files import locked
from gsqflow.gguf.checkpoint import GgufCheckpoint
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.models.sources.tokenizer import load_tokenizer
from gsqflow.planning.graph.result_files import CONVERSATIONS, TOKENS
from gsqflow.tensor_files import load_tensors

LENGTH, SEEDS, IMPORTANCE_WINDOWS = 256, (0, 1), 32
SOURCES = ("web", "self_chat", "mixture")
RUNS = {f"{source}-{seed}": (source, seed) for source in SOURCES for seed in SEEDS}
DISTILL = {"activation_checkpointing": False, "teacher": "cached"}
# Eight held-out windows are too few to choose among many steps, so only the last is judged.
ON_WEB = {"steps": 384, "batch": 4, "validation_steps": 384}
ON_ANSWERS = {"steps": 24, "batch": 4}
DISTILLATIONS: dict[str, dict[str, Any]] = {
    "scales": ON_WEB,
    "codes": ON_WEB | {"train": "codes"},
    # Fewer steps, as the conversations take time to write.
    "mixed": ON_WEB | {"steps": 256, "validation_steps": 256},
    "originals-answers": ON_ANSWERS,
    "students-answers": ON_ANSWERS,
}
WRITERS = {"originals-answers": "original", "students-answers": "student"}  # else it is web text
ANSWERED_WINDOWS = 48
TEXTS = ("wikitext", "code", "answers", "questions")


class Original(BlockModel):
    """Every file is compared with it on the same windows, so it goes through those once."""

    @cached_property
    def _known(self) -> dict[bytes, Tensor]:
        return {}

    def final_hidden(
        self, tokens: Tensor, depth: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if (key := tokens.numpy().tobytes()) not in self._known:
            self._known[key] = super().final_hidden(tokens, depth, dtype)
        return self._known[key]


class ChatBench(Bench):
    def stock_file(self, name: str, text: Path) -> Path:
        path, recipe = self.folder / f"stock-{name}.gguf", StockRecipe("IQ2_M")
        stock_tool.quantize(self.original, text, path, recipe, IMPORTANCE_WINDOWS)
        return path

    def source(self, name: str) -> Any:
        web = str(self.calibration)
        return {"web": web, "self_chat": "self_chat", "mixture": [web, "self_chat"]}[name]

    def settings(self, source: str, seed: int) -> dict[str, Any]:
        return {
            "seed": seed,
            "target_size": self.stock_file("web", self.texts["importance"]).stat().st_size,
            "data": {"source": self.source(source), "sequences": 32, "length": LENGTH},
            "probe": {"sequences": 8},
            "gumbel": {"steps": 10},
            "eval": {
                "source": self.source("web"),
                "windows": 2,
                "length": LENGTH,
                "samples": False,
            },
        }

    def calibrated(self, run: str) -> Row:
        if not (path := self.folder / f"{run}.gguf").exists():
            output = self.run(run, self.settings(*RUNS[run]), "--until", "export")
            shutil.copy(output / "export/model.gguf", path)
        return self.judged(path)

    def conversations(self, run: str, writer: str) -> Path:
        """Have the original, or the file of a run, answer the prompts of a calibration text."""
        if not (path := self.folder / f"{run}-{writer}.jsonl").exists():
            self.calibrated(asking := f"self_chat-{RUNS[run][1]}")
            prompts = self.folder / asking / "conversations/calibration" / CONVERSATIONS
            data = {"source": "self_chat", "sequences": ANSWERED_WINDOWS, "length": LENGTH}
            changes = {"seed": 7, "data": data, "self_chat": {"prompts": str(prompts)}}
            changes["model"] = self.dequantized(run) if writer == "student" else self.model
            output = self.run(path.stem, changes, "--until", "capture")
            shutil.copy(output / "conversations/calibration" / CONVERSATIONS, path)
        return path

    def dequantized(self, run: str) -> str:
        """Write the file of a run as a model's folder."""
        weights = GgufCheckpoint(self.calibrated(run)["path"], self._original)
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights.read(name))
        model.save_pretrained(folder := self.folder / f"{run}-model")
        load_tokenizer(Path(self.model)).save_pretrained(folder)
        return str(folder)

    def distilled(self, run: str, name: str) -> Row:
        """Distil the file of a run on further text."""
        if not (path := self.folder / f"{run}-{name}.gguf").exists():
            self.calibrated(run)
            own, writer = DISTILLATIONS[name], WRITERS.get(name)
            data = {"source": self.source("web")}
            if name == "mixed":
                data = {"source": {self.source("web"): 3, "self_chat": 1}}
            elif writer:
                # A few are left out, for sharing text with a scored window.
                data = {"source": str(self.conversations(run, writer))}
                data["sequences"] = ANSWERED_WINDOWS - 8
            own = own | {"micro_batch": own["batch"], "data": data}
            changes = self.settings(*RUNS[run]) | {"distill": DISTILL | own}
            output = self.run(run, changes, "--until", "export")
            jobs = gsqflow.open_run(output).jobs()
            writing = jobs["name"].eq("conversations/distillation")
            seconds = jobs["seconds"][writing | jobs["stage"].isin(["teacher", "distill"])].sum()
            stock_tool.remembered(path.with_suffix(".seconds"), lambda: float(seconds))
            shutil.copy(output / "export/model.gguf", path)
        minutes = float(path.with_suffix(".seconds").read_text()) / 60
        return self.in_llama_cpp(self.judged(path)) | {"minutes": minutes}

    def undistilled(self, run: str) -> Row:
        return self.in_llama_cpp(self.calibrated(run)) | {"minutes": 0}

    def in_llama_cpp(self, row: Row) -> Row:
        return row | {"llama.cpp": self.scored(dict(row))["wikitext"]}

    @cached_property
    def windows(self) -> dict[str, dict[str, Tensor]]:
        """`answers` are those of held-out conversations. `questions` are on other subjects."""
        (prompts := self.folder / "questions.txt").write_text("\n".join(questions(128)))
        files = {name: str(self.texts[name]) for name in ("wikitext", "code")}
        asked = {"self_chat": {"prompts": str(prompts)}}
        found = self._windows_of("files", files, 16, {})
        found |= self._windows_of("answers", {"answers": "self_chat"}, 32, {})
        return found | self._windows_of("questions", {"questions": "self_chat"}, 16, asked)

    def _windows_of(
        self, name: str, texts: dict[str, str], count: int, changes: dict[str, Any]
    ) -> dict[str, dict[str, Tensor]]:
        scored = {"source": self.source("web"), "windows": count, "length": LENGTH, "texts": texts}
        with locked(self.folder / "texts.lock"):
            output = self.run(name, changes | {"seed": 99, "eval": scored}, "--until", "capture")
        return {n: load_tensors(output / f"tokens/evaluation-{n}" / TOKENS) for n in texts}

    @cached_property
    def _original(self) -> Original:
        return Original(Path(self.model), CPU)

    def judged(self, path: Path) -> Row:
        def scores() -> dict[str, Any]:
            model = BlockModel(Path(self.model), CPU, False, GgufCheckpoint(path, self._original))
            scoring = partial(score, model, self._original, report=lambda *_: None)
            return {
                name: scoring(own["tokens"].long(), scored=own.get("scored"))
                for name, own in self.windows.items()
            }

        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        found = stock_tool.remembered(self.folder / f"{digest}.scores", scores)
        row = {"name": path.stem, "path": path} | {name: found[name]["kl"] for name in TEXTS}
        print(row, flush=True)
        return row

    def stock_rows(self) -> list[Row]:
        """Stock gets its importance matrix from the web text, and from our mixture's windows."""
        if not (mixed := self.folder / "mixture.txt").exists():
            data = self.settings("mixture", 0)["data"] | {"sequences": 80}
            output = self.run("importance", {"data": data}, "--until", "capture")
            tokenizer = load_tokenizer(Path(self.model))
            mixed.write_text("".join(map(tokenizer.decode, gsqflow.open_run(output).tokens())))
        texts = {"web": self.texts["importance"], "mixture": mixed}
        return [self.judged(self.stock_file(name, text)) for name, text in texts.items()]


def source_checks(stock: list[Row], ours: dict[str, list[Row]]) -> dict[str, bool]:
    means = {s: {t: mean(row[t] for row in rows) for t in TEXTS} for s, rows in ours.items()}
    checks = {}
    for source in ("self_chat", "mixture"):
        gain = 1 - means[source]["answers"] / means["web"]["answers"]
        checks[f"{source} lowers the KL on answers by at least 15%: {gain:.0%}"] = gain >= 0.15
        for text in TEXTS:
            share = max(row[text] for row in ours[source]) / min(row[text] for row in stock)
            checks[f"On {text} it is no worse than llama-quantize: {source}, {share:.2f}"] = (
                share <= 1
            )
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("calibration", "wikitext", "folder"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    names = ["stock", *RUNS, "undistilled", *DISTILLATIONS]
    parser.add_argument("--only", nargs="+", choices=names)
    parser.add_argument("--distil", choices=RUNS, default="self_chat-1", help="the file to distil")
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder, wide = options.folder, options.folder / "widened-model"
    with locked(folder / "lock"):
        texts = write_texts(options.calibration, options.wikitext, folder)
        if not (wide / "model.safetensors").exists():
            widen(wide, INSTRUCT)
    bench = ChatBench(str(wide), folder / "runs", options.calibration, texts)
    bench.folder.mkdir(exist_ok=True)
    parts: dict[str, Callable[[], Any]] = {name: partial(bench.calibrated, name) for name in RUNS}
    parts |= {name: partial(bench.distilled, options.distil, name) for name in DISTILLATIONS}
    parts |= {"stock": bench.stock_rows, "undistilled": partial(bench.undistilled, options.distil)}
    if options.only:
        for name in options.only:
            parts[name]()
        return 0

    stock = bench.stock_rows()
    ours = {source: [bench.calibrated(f"{source}-{seed}") for seed in SEEDS] for source in SOURCES}
    table = display.table("file", "bytes", *TEXTS)
    for row in (*stock, *(row for rows in ours.values() for row in rows)):
        table.add_row(
            row["name"], f"{row['path'].stat().st_size:,}", *(f"{row[t]:.3f}" for t in TEXTS)
        )
    display.console().print(table)

    start = bench.undistilled(options.distil)
    distilled = [parts[name]() for name in DISTILLATIONS]
    columns = (*TEXTS, "llama.cpp")
    table = display.table("file", "minutes", *columns)
    for row in (start, *distilled):
        table.add_row(row["name"], f"{row['minutes']:.0f}", *(f"{row[c]:.3f}" for c in columns))
    display.console().print(table)
    gain = 1 - min(row["llama.cpp"] for row in distilled) / start["llama.cpp"]
    check = {f"Distillation lowers the KL in llama.cpp by at least 15%: {gain:.0%}": gain >= 0.15}
    return report(source_checks(stock, ours) | check)


if __name__ == "__main__":
    sys.exit(main())
