"""Compare our GGUF files with llama-quantize's, by their KL in llama.cpp. Exits 1 on a miss.

It needs llama.cpp's programs on PATH. All results stay in FOLDER, and a second call goes on from
them. Everything runs on one thread, so calls with different `--only` names can run side by side.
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
import torch
from training import report
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gsqflow
from gsqflow import display
from gsqflow.evaluation.stock_files import StockRecipe
from gsqflow.files import locked
from gsqflow.report.baseline import chart

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HEAD_WIDTH = 768, 64
OURS = {"threads": 1, "device": "cpu"}
WINDOWS = {"sequences": 64, "length": 256, "held_out": 4}
# The most that our KL may be of stock's, at the size of each of these files.
SIZES = {"IQ2_XS": 0.5, "IQ2_M": 0.6, "IQ3_XXS": 0.6, "Q3_K_M": 0.6, "Q4_K_M": 0.8}
# Our name for a type, and the name under which llama-quantize's `--pure` writes it.
PURE = {"q2_k": "Q2_K", "q4_k": "Q4_K_S", "iq2_s": "IQ2_M"}
TEXT_CHARACTERS = 400_000  # more than llama-imatrix uses, which tokenizes all that it is given
CHAT_BYTES = 80_000_000
# At this model's own width, no file of llama-quantize's defaults is that small. These spend what
# IQ4_NL leaves in different ways: the embedding's type, and then those of some linears.
CHAT_RIVALS = {
    "plain": ("iq4_nl", "ffn_down=q4_k"),
    "values": ("iq4_nl", "attn_v=q8_0", "attn_k=q5_0", "ffn_down=q4_k"),
    "embedding-4": ("q4_1", "attn_v=q5_1", "ffn_down=q4_k"),
    "embedding-5": ("q5_0", "attn_v=q5_0", r"blk\.(1[2-9]|[3-5])\.ffn_down=iq3_s"),
    "embedding-6": ("q5_1", "ffn_down=iq3_s"),
}
QUESTION, EXPECTED = "What is the capital of France?", "Paris"
Row = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    """One model, in a folder of its own."""

    model: str
    folder: Path
    calibration: Path
    texts: dict[str, Path]  # `importance`, and those that are scored
    scored_windows: ClassVar = dict.fromkeys(("wikitext", "code"), stock_tool.SCORED_WINDOWS)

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
        jobs = gsqflow.open_run(output).jobs()
        seconds, choosing = jobs["seconds"], jobs["stage"].isin(["measure", "allocate"])
        times = {"seconds": seconds.sum(), "measuring": seconds[choosing].sum() / seconds.sum()}
        return self.scored({"name": f"gsqflow {name}", "path": output / "model.gguf"} | times)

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


@torch.no_grad()
def widen(target: Path, model: str = BASE) -> None:
    """Pad the model with zeros to rows of whole 256s, which every type fits."""
    narrow = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    # The zeros lower every mean square by this factor, which the norms make up for.
    factor, heads = narrow.config.hidden_size / WIDTH, WIDTH // HEAD_WIDTH
    config = AutoConfig.from_pretrained(
        model,
        hidden_size=WIDTH,
        head_dim=HEAD_WIDTH,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
        rms_norm_eps=factor * narrow.config.rms_norm_eps,
    )
    wide = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for (name, old), new in zip(narrow.named_parameters(), wide.parameters(), strict=True):
        gaps = [
            n for axis in reversed(range(old.ndim)) for n in (0, new.size(axis) - old.size(axis))
        ]
        new.copy_(torch.nn.functional.pad(old * factor**0.5 if "norm" in name else old, gaps))
    AutoTokenizer.from_pretrained(model).save_pretrained(target)
    wide.save_pretrained(target)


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


def by_size(bench: Bench, kind: str) -> tuple[list[Row], dict[str, bool]]:
    stock = bench.scored(bench.stock(kind, kind), "code")
    ours = bench.scored(bench.ours(f"as-{kind}", {"target_size": stock["bytes"]}), "code")
    share, code = (ours[text] / stock[text] for text in ("wikitext", "code"))
    return [stock, ours], {
        f"At {kind}'s size, our file is no larger": ours["bytes"] <= stock["bytes"],
        f"Its KL is at most {SIZES[kind]} of stock's: {share:.2f}": share <= SIZES[kind],
        f"On code it is no higher than {kind}'s: {code:.2f}": code <= 1,
        f"Measuring for it takes at most 25%: {ours['measuring']:.0%}": ours["measuring"] <= 0.25,
    }


def by_type(bench: Bench, name: str) -> tuple[list[Row], dict[str, bool]]:
    """Both files hold the embedding in Q8_0, so that only the linears differ."""
    stock = bench.stock(f"pure-{name}", PURE[name], "--pure", "--token-embedding-type", "q8_0")
    text = {"source": str(bench.calibration)} | WINDOWS | {"sequences": 32}
    short = {"data": text, "gumbel": {"steps": 10}}
    ours = bench.ours(name, {"quant": {"format": name}, "embedding": "q8_0"} | short)
    share = ours["wikitext"] / stock["wikitext"]
    return [stock, ours], {f"Our {name.upper()} has a lower KL: {share:.2f}": share < 1}


def chat_rivals(bench: Bench) -> list[Row]:
    rows = []
    for name, (embedding, *linears) in CHAT_RIVALS.items():
        # The linears that no pattern names take the last one.
        patterns = (f for each in (*linears, r"blk\..*=iq4_nl") for f in ("--tensor-type", each))
        rows.append(bench.stock(name, "IQ4_XS", "--token-embedding-type", embedding, *patterns))
    return rows


def for_chat(bench: Bench) -> tuple[list[Row], dict[str, bool]]:
    rivals, ours = chat_rivals(bench), bench.ours("80MB", {"target_size": CHAT_BYTES})
    best = min(row["wikitext"] for row in rivals if row["bytes"] <= CHAT_BYTES)
    said = stock_tool.answer(bench.folder / "80MB/model.gguf", QUESTION)
    return [*rivals, ours], {
        f"The chat model takes at most 80 MB: {ours['bytes']:,}": ours["bytes"] <= CHAT_BYTES,
        f"Its KL is below every rival's: {ours['wikitext'] / best:.2f}": ours["wikitext"] < best,
        f"It answers and stops: {said!r}": EXPECTED in said and "[end of text]" in said,
    }


def draw(pairs: dict[str, list[Row]], path: Path) -> None:
    stock, ours = (
        [
            {"name": kind, "bytes": pair[side]["bytes"], "kl": pair[side]["wikitext"]}
            for kind, pair in pairs.items()
        ]
        for side in (0, 1)
    )
    path.write_bytes(chart(ours, stock, "svg"))


def main() -> int:
    parser, names = argparse.ArgumentParser(description=__doc__), [*SIZES, *PURE, "chat"]
    for argument in ("calibration", "wikitext", "folder"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    folder, wide = options.folder, options.folder / "widened-model"
    with locked(folder / "lock"):
        texts = write_texts(options.calibration, options.wikitext, folder)
        if not (wide / "model.safetensors").exists():
            widen(wide)
    widened = Bench(str(wide), folder / "widened", options.calibration, texts)
    chat = Bench(INSTRUCT, folder / "chat", options.calibration, texts)
    for bench in (widened, chat):
        bench.folder.mkdir(exist_ok=True)

    found = {}
    checks: dict[str, bool] = {}
    for name in options.only:
        compare = by_size if name in SIZES else by_type
        found[name], own = for_chat(chat) if name == "chat" else compare(widened, name)
        checks |= own
    table = display.table("file", "bytes", "KL on WikiText-2", "on code", "time")
    for row in (row for rows in found.values() for row in rows):
        scores = (f"{row[text]:.4f}" if text in row else "" for text in ("wikitext", "code"))
        table.add_row(row["name"], f"{row['bytes']:,}", *scores, display.duration(row["seconds"]))
    display.console().print(table)
    if SIZES.keys() <= found.keys():
        draw({kind: found[kind] for kind in SIZES}, folder / "kl-against-bytes.svg")
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
