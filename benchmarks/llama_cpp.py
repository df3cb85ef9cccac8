"""SmolLM2-135M in llama.cpp: llama_cpp.py CALIBRATION WIKITEXT FOLDER

Needs llama-perplexity and llama-quantize on PATH. Its files stay in FOLDER. Exits 1 on a miss.
"""

import json
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from training import report
from transformers import AutoModelForCausalLM

from gsqflow.gguf.writer import unquantized_file
from gsqflow.models.block_model import BlockModel

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH, WINDOWS = 512, 16


def run_workflow(output: Path, calibration: str, **changes: Any) -> Path:
    config = {
        "model": MODEL,
        "output": str(output),
        "threads": 1,
        "data": {"source": calibration, "sequences": 16, "length": 256, "held_out": 2},
        "eval": {"source": calibration, "windows": 1, "length": 128},
    }
    (path := output.with_suffix(".yaml")).write_text(json.dumps(config | changes))
    subprocess.run([Path(sys.executable).with_name("gsqflow"), "run", path], check=True)
    return output


def in_llama_cpp(gguf: Path, text: str, *flags: str | Path) -> float:
    sizes = "-c", str(LENGTH), "-b", str(LENGTH), "--chunks", str(WINDOWS)
    command = ["llama-perplexity", "-m", gguf, "-f", text, "-t", "1", *sizes, *flags]
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", printed.stdout + printed.stderr)[-1])


@torch.no_grad()
def in_transformers(folder: Path, logits_file: Path) -> float:
    """Score the tokens that llama.cpp wrote down, as it does: each window's second half."""
    windows = np.fromfile(logits_file, "<i4", LENGTH * WINDOWS, offset=20).reshape(WINDOWS, 1, -1)
    model, loss = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0.0
    for window in torch.from_numpy(windows).long():
        logits = model(window, logits_to_keep=LENGTH // 2).logits[0, :-1]
        loss += float(torch.nn.functional.cross_entropy(logits, window[0, LENGTH // 2 + 1 :]))
    return math.exp(loss / WINDOWS)


def main(calibration: str, wikitext: str, name: str) -> int:
    (folder := Path(name)).mkdir(exist_ok=True)
    four_bits = {"quant": {"bits": 4}, "gumbel": {"steps": 0}, "export": ["hf", "gguf"]}
    output, logits = run_workflow(folder / "q4_0", calibration, **four_bits), folder / "logits"
    theirs = in_llama_cpp(output / "model.gguf", wikitext, "--save-all-logits", logits)
    ours = in_transformers(output / "model", logits)
    print(agreement := f"Q4_0 scores {theirs:.3f}, and within 1% in transformers: {ours:.3f}")

    original, start = folder / "bf16.gguf", folder / "q2_k.gguf"
    source = Path(snapshot_download(MODEL, allow_patterns="config.json"))
    unquantized_file(BlockModel(source, torch.device("cpu")), MODEL, {}, folder).write(original)
    subprocess.run(["llama-quantize", original, start, "Q2_K"], capture_output=True, check=True)
    refining = {"init": {"gguf": str(start)}, "gumbel": {"steps": 16, "batch": 2}}
    refined = run_workflow(folder / "refined", calibration, **refining) / "model.gguf"
    before, after = (in_llama_cpp(path, wikitext) for path in (start, refined))
    sizes = [path.stat().st_size for path in (start, refined)]
    return report(
        {
            agreement: abs(theirs / ours - 1) <= 0.01,
            f"Refining Q2_K lowers its perplexity: {before:.3f} -> {after:.3f}": after < before,
            f"It keeps the file's size: {sizes[0]:,} -> {sizes[1]:,} bytes": sizes[0] == sizes[1],
        }
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 4 else __doc__)
