"""Peak memory by stage, with ten times the calibration text and with ten times the layers.

The model has random weights, a dense first layer and experts in the rest, so every stage runs.
"""

import json
import random
import string
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import yaml
from pipeline import usage_by_stage
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from gsqflow import display

LAYERS, SEQUENCES, LENGTH, VOCABULARY = 3, 32, 256, 4096
RUNS = {"baseline": (1, 1), "10x text": (10, 1), "10x layers": (1, 10)}
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "mlp_only_layers": [0],
    "vocab_size": VOCABULARY,
}


def prepare(folder: Path, layers: int, sequences: int) -> Path:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, **SIZES)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "model")
    source = random.Random(0)
    words = [
        f"{''.join(source.choices(string.ascii_lowercase, k=2))}{n}" for n in range(VOCABULARY)
    ]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    with (folder / "text.jsonl").open("w") as file:
        for _ in range(100 * sequences):
            print(json.dumps({"text": " ".join(source.choices(words, k=LENGTH))}), file=file)
    text = {"source": str(folder / "text.jsonl"), "length": LENGTH}
    recipe = {
        "model": str(folder / "model"),
        "output": str(folder / "output"),
        "device": "cpu",
        "data": text | {"sequences": sequences},
        "hessian": {"sequences": sequences},
        "gumbel": {"steps": 3},
        "experts": {"shards": 2},
        "eval": text | {"windows": 4},
        "export": ["hf", "dense"],
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def peaks(more_text: int, more_layers: int) -> dict[str, int]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        recipe = prepare(folder, more_layers * LAYERS, more_text * SEQUENCES)
        command: list[str | Path] = [
            Path(sys.executable).with_name("gsqflow"),
            "run",
            recipe,
            "--cores",
            "1",
        ]
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
        stages = usage_by_stage(folder / "output")
    by_stage = {stage: max(job.peak_memory for job in jobs) for stage, jobs in stages.items()}
    return by_stage | {"the run": max(by_stage.values())}


def main() -> None:
    baseline, *others = (peaks(*factors) for factors in RUNS.values())
    table = display.table("", *RUNS)
    for stage, peak in baseline.items():
        grown = (f"{display.size(run[stage])} ({run[stage] / peak - 1:+.0%})" for run in others)
        table.add_row(stage, display.size(peak), *grown)
    display.console().print(table)


if __name__ == "__main__":
    main()
