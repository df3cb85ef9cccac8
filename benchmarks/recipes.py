"""Time a dry run of each recipe in config/, on a config.json with its model's published sizes."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from gsqflow import display
from gsqflow.commands.plan import gather
from gsqflow.store.history import begin_attempt
from gsqflow.store.manifest import require_manifest
from gsqflow.store.output import look_at
from gsqflow.store.tickets import read_ticket
from gsqflow.store.worklist import Worklist

RECIPES = Path(__file__).parents[1] / "config"
_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _LLAMA
    | {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
    },
    "llama-3.1-70b": _LLAMA
    | {
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
    },
    "qwen3-14b": {
        "model_type": "qwen3",
        "num_hidden_layers": 40,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "gemma-3-12b": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 48,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "vocab_size": 262208,
        "tie_word_embeddings": True,
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 35,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "layer_types": (4 * ["sliding_attention"] + ["full_attention"]) * 7,
        "vocab_size": 262144,
        "tie_word_embeddings": True,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "vocab_size": 201088,
    },
    "glm-4.5-air": {
        "model_type": "glm4_moe",
        "num_hidden_layers": 46,
        "first_k_dense_replace": 1,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "vocab_size": 151552,
    },
    "gemma-3-27b": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 62,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "vocab_size": 262208,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "vocab_size": 151936,
    },
    "kimi-k2.5": {
        "model_type": "kimi_k25",
        "text_config": {
            "model_type": "kimi_k2",
            "num_hidden_layers": 61,
            "first_k_dense_replace": 1,
            "hidden_size": 7168,
            "intermediate_size": 18432,
            "num_attention_heads": 64,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "n_routed_experts": 384,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 2048,
            "vocab_size": 163840,
        },
    },
}


def stand_in(name: str, folder: Path, **changes: Any) -> Path:
    """Return a copy of the recipe whose model is a folder with only a config.json."""
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(
        json.dumps({"tie_word_embeddings": False} | SHAPES[name])
    )
    recipe = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    paths = {"model": str(folder / "model"), "output": str(folder / "output")}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | paths | changes))
    return folder / "recipe.yaml"


def start_seconds(work: Worklist) -> float:
    """Time what a job reads to learn its task, as the mean over a hundred jobs of all kinds."""
    begin_attempt(work, 1)
    jobs, started = random.Random(0).sample(work.pending, 100), time.monotonic()
    for job in jobs:
        require_manifest(work.layout)
        ticket = read_ticket(work.layout, job.key)
        assert ticket
    return (time.monotonic() - started) / len(jobs)


def main() -> None:
    headings = "recipe", "jobs", "dry run", "a job's start", "model", "disk", "memory of a job"
    table = display.table(*headings)
    runs: list[tuple[str, str, dict[str, Any]]] = [
        (name, name, {}) for name in SHAPES if (RECIPES / f"{name}.yaml").exists()
    ]
    runs.append(("the same, all linears", "kimi-k2.5", {"include": []}))
    runs.append(("the same, 128 shards", "kimi-k2.5", {"include": [], "experts": {"shards": 128}}))
    for label, name, changes in runs:
        with TemporaryDirectory() as folder:
            recipe, started = stand_in(name, Path(folder), **changes), time.monotonic()
            command: list[str | Path] = [
                Path(sys.executable).with_name("gsqflow"),
                "run",
                recipe,
                "--dry-run",
            ]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            taken, plan = time.monotonic() - started, gather(work := look_at(recipe))
            start = start_seconds(work)
        table.add_row(
            label,
            str(plan["jobs_to_run"]),
            f"{taken:.1f} s",
            f"{1000 * start:.1f} ms",
            *(display.size(plan[key]) for key in ("model_bytes", "disk_bytes", "memory_bytes")),
        )
    display.console().print(table)


if __name__ == "__main__":
    main()
