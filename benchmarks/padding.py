"""Make a file smaller than any that llama-quantize can, by padding. Exits 1 on a miss.

The rows of SmolLM2-360M aren't whole blocks of 256, so stock's IQ2_M takes 4.7 bits a weight. Ours
has to take 0.8 of those bytes at most, have a lower KL in llama.cpp, and chat. It needs llama.cpp's
programs on PATH. All results stay in FOLDER, and a second call goes on from them.
"""

import argparse
import sys
from pathlib import Path

import stock_tool
from training import report
from versus_stock import Bench, write_texts

MODEL, STOCK, SHARE = "HuggingFaceTB/SmolLM2-360M-Instruct", "IQ2_M", 0.8
QUESTION, EXPECTED = "What is the capital of France?", "Paris"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("calibration", "wikitext", "folder"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    texts = write_texts(options.calibration, options.wikitext, options.folder)
    bench = Bench(MODEL, options.folder, options.calibration, texts)

    stock = bench.scored(bench.stock(STOCK, STOCK), "code")
    size = int(SHARE * stock["bytes"])
    draft = {"effort": "draft", "data": {"source": str(options.calibration)}, "target_size": size}
    ours = bench.scored(bench.ours("padded", draft), "code")
    said = stock_tool.answer(ours["path"], QUESTION)
    checks = {f"Our file takes at most {size:,} bytes: {ours['bytes']:,}": ours["bytes"] <= size}
    for text in ("wikitext", "code"):
        claim = f"Its KL on {text} is below stock's {stock[text]:.3f}: {ours[text]:.3f}"
        checks[claim] = ours[text] < stock[text]
    checks[f"It answers and stops: {said!r}"] = EXPECTED in said and "[end of text]" in said
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())
