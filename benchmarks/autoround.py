"""Time and score gsqflow beside AutoRound, on one thread and the same windows.

It needs `pip install auto-round==0.16.1`. Both quantize every linear of the blocks to 3 bits, in
groups of 64. The times leave out imports, tokenizing, exporting and scoring. The two run at once, a
core each, so that a shared machine's changing load falls on both alike.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from pipeline import usage_by_stage
from transformers import AutoModelForCausalLM, AutoTokenizer

from gsqflow import display
from gsqflow.config.values import merged
from gsqflow.evaluation.scoring import score
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.planning.graph.result_files import TOKENS
from gsqflow.store.output import look_at
from gsqflow.tensor_files import load_tensors

BITS, GROUP_SIZE, WINDOWS, LENGTH, STEPS, BATCH = 3, 64, 128, 256, 40, 4
TIMED = ("capture", "hessian", "gptq", "gumbel", "pack", "propagate")
SETTINGS: dict[str, dict[str, Any]] = {
    # As AutoRound, it trains every linear and no norm, with two codes for each weight.
    "same": {
        "data": {"sequences": WINDOWS},
        "hessian": {"sequences": 12, "sequential": False},
        "gptq": {"drift_correction": 0},
        "gumbel": {"steps": STEPS, "batch": BATCH, "shifts": "nearest", "train_norms": False},
    },
    "short": {"data": {"sequences": 16}, "gumbel": {"steps": 0, "batch": BATCH}},
}


def run_config(options: argparse.Namespace, name: str, *flags: str) -> None:
    path = options.folder / f"{name}.yaml"
    config = {
        "model": options.model,
        "output": str(options.folder / name),
        "device": "cpu",
        "threads": 1,
        "data": {"source": options.calibration, "held_out": 4, "length": LENGTH},
        "quant": {"bits": BITS, "group_size": GROUP_SIZE},
        "eval": {"source": options.evaluation, "windows": options.windows, "samples": False},
    }
    path.write_text(json.dumps(merged(config, SETTINGS[name])))
    command = [sys.executable, "-m", "gsqflow.cli", "run", str(path), "--cores", "1"]
    subprocess.run([*command, *flags], check=True, stdout=sys.stderr)


def run_ours(options: argparse.Namespace, name: str) -> tuple[float, dict[str, float]]:
    run_config(options, name)
    stages = usage_by_stage(options.folder / name)
    seconds = sum(job.seconds for stage in TIMED for job in stages.get(stage, ()))
    return seconds, json.loads((options.folder / name / "metrics.json").read_text())


def run_autoround(ours: Path, target: Path) -> tuple[float, dict[str, float]]:
    """It gets the windows of our output `ours`, and is scored as that was."""
    from auto_round import AutoRound

    calibration, evaluation = (
        load_tensors(ours / "tokens" / split / TOKENS)["tokens"].long()
        for split in ("calibration", "evaluation")
    )
    source = look_at(ours).plan.spec.model.folder
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    started = time.monotonic()
    tool = AutoRound(
        model,
        AutoTokenizer.from_pretrained(source),
        bits=BITS,
        group_size=GROUP_SIZE,
        iters=STEPS,
        batch_size=BATCH,
        nsamples=WINDOWS,
        seqlen=LENGTH,
        dataset=list(calibration[:WINDOWS].split(1)),
        device_map="cpu",
    )
    quantized = tool.quantize()[0]
    seconds = time.monotonic() - started
    quantized.save_pretrained(target)
    models = BlockModel(target, CPU), BlockModel(source, CPU)
    return seconds, score(*models, evaluation, lambda *_: None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("evaluation")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=64, help="of 512 tokens, to score")
    parser.add_argument("--folder", type=Path, default=Path("results/autoround"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    run_config(options, "same", "--until", "capture")
    with ThreadPoolExecutor(1) as other_core:
        ours = {name: other_core.submit(run_ours, options, name) for name in SETTINGS}
        peer = run_autoround(options.folder / "same", options.folder / "theirs")
    rows = {name: each.result() for name, each in ours.items()} | {"AutoRound": peer}
    layers = look_at(options.folder / "same").plan.spec.model.shape.layers
    table = display.table("", "seconds a layer", "perplexity", "KL")
    for name, (seconds, own) in rows.items():
        table.add_row(
            name, f"{seconds / layers:.1f}", f"{own['perplexity']:.2f}", f"{own['kl']:.3f}"
        )
    display.console().print(table)
    (same, same_scores), (short, short_scores), (theirs, their_scores) = rows.values()
    is_better = max(same_scores["kl"], short_scores["kl"]) < their_scores["kl"]
    return 0 if same <= theirs and 2 * short <= theirs and is_better else 1


if __name__ == "__main__":
    sys.exit(main())
