"""Check every kernel and every target for a GPU, and write a table for docs/gpu.md.

Exits 1 on a miss.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pipeline import report as report_stages
from pipeline import usage_by_stage
from training import Row

from gsqflow.config.loading import with_changes

RECIPE: dict[str, Any] = {
    "device": "cuda",
    "data": {"sequences": 1024, "length": 512},
    "quant": {"bits": 2, "group_size": 64},
    "gumbel": {"steps": 640, "batch": 16},
    "eval": {"windows": 64, "length": 512, "samples": False},
}
PAPER = {
    "recipe": "paper",
    "gptq": {"damping": 0.1},
    "gumbel": {"logit_rate": 2e-4, "scale_rate": 1e-4},
}
SMALL = {
    "device": "auto",
    "max_layers": 1,
    "data": {"sequences": 4, "length": 32},
    "gumbel": {"steps": 2, "batch": 2},
    "eval": {"windows": 1, "length": 32},
}
AUTHORS_PERPLEXITY = 74.2  # of their code, with those settings
FIRST_LAYER = "layers/000/pack/packed.safetensors"


def run_workflow(config: dict[str, Any], output: Path, *targets: Path) -> float:
    """Return the run's seconds."""
    path = output.with_suffix(".yaml")
    path.write_text(json.dumps(config | {"output": str(output)}))
    started = time.monotonic()
    command = [sys.executable, "-m", "gsqflow.cli", "run", path, *targets]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return time.monotonic() - started


def perplexity(output: Path) -> float:
    return json.loads((output / "metrics.json").read_text())["perplexity"]


def workflow_targets(
    config: dict[str, Any], distill: dict[str, int], paper_recipe: dict[str, Any], folder: Path
) -> list[Row]:
    first, timed, paper = (folder / name for name in ("first", "timed", "paper"))
    run_workflow(config, first, first / FIRST_LAYER)  # this downloads the model, and compiles
    taken, stages = run_workflow(config, timed), usage_by_stage(timed)
    report_stages(stages, taken, max(job.peak_memory for jobs in stages.values() for job in jobs))
    plain, same = (
        perplexity(timed),
        (first / FIRST_LAYER).read_bytes() == (timed / FIRST_LAYER).read_bytes(),
    )
    # So small a model leaves the GPU mostly idle, and these two aren't timed.
    with ThreadPoolExecutor() as threads:
        runs = (config | {"distill": distill}, with_changes(config, paper_recipe))
        list(threads.map(run_workflow, runs, (timed, paper)))
    distilled, papers = perplexity(timed), perplexity(paper)
    return [
        ("SmolLM2-135M takes at most 180 s", f"{taken:.0f} s", taken <= 180),
        ("It scores at most 42", f"{plain:.2f}", plain <= 42),
        ("Two runs of its first layer give the same bytes", "", same),
        ("Distilled, it scores at most 37.5", f"{distilled:.2f}", distilled <= 37.5),
        (
            "The paper's recipe is within 10% of 74.2",
            f"{papers:.2f}",
            papers <= 1.1 * AUTHORS_PERPLEXITY,
        ),
    ]


def layer_targets(small: bool, folder: Path) -> list[Row]:
    """In a process of its own, which gives the GPU's memory back."""
    script, path = Path(__file__).with_name("training.py"), folder / "layers.json"
    subprocess.run(
        [sys.executable, str(script), f"--json={path}", *small * ["--small"]], check=False
    )
    if not path.exists():
        return [("The benchmark of single layers runs", "", False)]
    return [(target, figure, met) for target, figure, met in json.loads(path.read_text())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="any `source` with 600,000 tokens or more")
    parser.add_argument("wikitext", help="WikiText-2's raw test split")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="or a copy")
    parser.add_argument("--table", type=Path, default=Path("gpu-targets.md"))
    parser.add_argument(
        "--small", action="store_true", help="try it; a CPU needs TRITON_INTERPRET=1"
    )
    options, started = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available() and not options.small:
        sys.exit("These targets need a CUDA GPU, and torch finds none.")
    texts = {"data": {"source": options.calibration}, "eval": {"source": options.wikitext}}
    config = with_changes(with_changes(RECIPE, texts), SMALL if options.small else {})
    distill = {"steps": 2 if options.small else 300}
    paper = with_changes(PAPER, {"gumbel": {"hessian_steps": 2}} if options.small else {})
    with TemporaryDirectory() as name:
        rows = layer_targets(options.small, Path(name))
        write_table(rows, options.table)  # in case a later run fails
        rows += workflow_targets(config | {"model": options.model}, distill, paper, Path(name))
    taken = time.monotonic() - started
    write_table(
        [*rows, ("All this takes under 600 s", f"{taken:.0f} s", taken < 600)], options.table
    )
    print(options.table.read_text())
    return int(not all(met for _, _, met in rows))


def write_table(rows: list[Row], path: Path) -> None:
    lines = ["| Target | Measured | |", "|---|---|---|"]
    lines += [
        f"| {target} | {figure} | {'met' if met else 'missed'} |" for target, figure, met in rows
    ]
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    sys.exit(main())
