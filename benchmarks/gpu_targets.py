"""Check every target for a GPU: gpu_targets.py CALIBRATION WIKITEXT [MODEL]

CALIBRATION is any `source` with 600,000 tokens or more, WIKITEXT is WikiText-2's raw test split,
and MODEL is a copy of SmolLM2-135M for a machine without a network. Exits 1 on a miss.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pipeline import report as report_stages
from pipeline import usage_by_stage
from training import report

RECIPE: dict[str, Any] = {
    "device": "cuda",
    "data": {"sequences": 1024, "length": 512},
    "quant": {"bits": 2, "group_size": 64},
    "gumbel": {"steps": 640, "batch": 16},
    "eval": {"windows": 64, "length": 512},
}
PAPER = {
    "recipe": "paper",
    "gptq": {"damping": 0.1},
    "gumbel": RECIPE["gumbel"] | {"logit_rate": 2e-4, "scale_rate": 1e-4},
}
AUTHORS_PERPLEXITY = 74.2  # of their code, with those settings


def run_workflow(config: dict[str, Any], output: Path) -> tuple[float, float, bytes]:
    """Return the run's seconds, its perplexity and its weights."""
    path = output.with_suffix(".yaml")
    path.write_text(json.dumps(config | {"output": str(output)}))
    started = time.monotonic()
    subprocess.run([Path(sys.executable).with_name("gsqflow"), "run", path], check=True)
    taken = time.monotonic() - started
    stages = usage_by_stage(output)
    report_stages(stages, taken, max(job.peak_memory for jobs in stages.values() for job in jobs))
    perplexity = json.loads((output / "metrics.json").read_text())["perplexity"]
    return taken, perplexity, (output / "model/model.safetensors").read_bytes()


def workflow_targets(
    calibration: str, wikitext: str, model: str = "HuggingFaceTB/SmolLM2-135M"
) -> dict[str, bool]:
    texts = {
        "data": RECIPE["data"] | {"source": calibration},
        "eval": RECIPE["eval"] | {"source": wikitext},
    }
    config = RECIPE | texts | {"model": model}
    # The first run also downloads the model and compiles the kernels, so the second is timed.
    with TemporaryDirectory() as folder:
        first, (taken, perplexity, weights) = (run_workflow(config, Path(folder) / n) for n in "ab")
        distilled = run_workflow(config | {"distill": True}, Path(folder) / "b")[1]
        paper = run_workflow(config | PAPER, Path(folder) / "paper")[1]
    return {
        f"Distilled, it scores at most 37.5: {distilled:.2f}": distilled <= 37.5,
        f"The paper's recipe is within 10%, or better: {paper:.2f}": paper
        <= 1.1 * AUTHORS_PERPLEXITY,
        f"SmolLM2-135M takes at most 180 s: {taken:.0f} ({first[0]:.0f} the first time)": taken
        <= 180,
        f"It scores at most 42: {perplexity:.2f}": perplexity <= 42,
        "The workflow gives the same bytes twice": weights == first[2],
    }


def main(arguments: list[str]) -> int:
    if not torch.cuda.is_available():
        sys.exit("These targets need a CUDA GPU, and torch finds none.")
    # In a process of its own, which gives the GPU's memory back.
    layers = subprocess.run([sys.executable, Path(__file__).with_name("training.py")], check=False)
    targets = {"The targets for single layers, listed above": layers.returncode == 0}
    return report(targets | workflow_targets(*arguments))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) in (3, 4) else __doc__)
