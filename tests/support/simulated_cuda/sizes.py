"""Count GPU memory and disk traffic at real models' sizes, and print them beside the plan's.

PYTHONPATH=tests:benchmarks python -m support.simulated_cuda.sizes [CASE ...]
"""

import argparse
import gc
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from support.simulated_cuda import install

RECIPES = Path(__file__).parents[3] / "config"
TEXT = {"source": "text.txt"}
# `effort: standard`, with few windows and steps. A peak depends on neither, but for the pool.
STANDARD = {
    "effort": "standard",
    "data": TEXT | {"sequences": 8, "held_out": 1},
    "hessian": {"sequences": 7},  # not all, as in the effort, so `propagate` has to run the block
    "gumbel": {"steps": 2, "batch": 8},
    "eval": TEXT | {"windows": 4},
    "quant": {"bits": 2, "group_size": 128},
    "distill": {"steps": 2, "batch": 1, "teacher": "cached"},
}
GENERATED = {"data": STANDARD["data"] | {"source": "self"}}
MEASURED = {"target_size": "1TB", "export": "hf", "distill": False, "probe": {"bits": [2, 4]}}
MEASURED |= {"data": TEXT | {"sequences": 16, "held_out": 1}}
# The last layer trains against a quantized head, and so does distillation.
TYPED = {"quant": {"format": "q2_k"}, "head": "q6_k", "export": "dense"}
TYPED |= {"gumbel": {"steps": 1, "batch": 4}}
GPUS = {"llama-3.1-8b": "24GB", "gemma-3-27b": "24GB", "llama-3.1-70b": "48GB"}
FEWER = 32  # times the windows of a recipe whose traffic is counted


def memory_cases(model):
    standard = STANDARD | {"hardware": {"gpu_memory": GPUS[model]}}
    one_layer = {"num_hidden_layers": 1}
    cases = {
        model: (model, {}, standard | GENERATED, None),
        f"{model} measured": (model, one_layer, standard | MEASURED, "measure"),
        f"{model} in GGUF types": (model, one_layer, standard | TYPED, "distill"),
    }
    if model == "llama-3.1-8b":
        in_float32 = standard | GENERATED | {"cuda": {"precision": "float32"}}
        cases[f"{model} in float32"] = model, {"num_hidden_layers": 2}, in_float32, None
    return cases


def small_card_cases():
    """Few layers show every peak but that of distillation, which also grows with their number."""

    def case(model, memory, changes, config, until=None):
        return model, changes, STANDARD | {"hardware": {"gpu_memory": memory}} | config, until

    one, two = {"num_hidden_layers": 1}, {"num_hidden_layers": 2}
    draft = {"effort": "draft", "data": TEXT, "hessian": {}, "gumbel": {}, "distill": False}
    draft |= {"quant": {"bits": 4}, "eval": TEXT}
    # With its wider MLP, its wider heads, and keys that an earlier layer has made.
    shared = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    shared |= {"layer_types": 2 * ["sliding_attention", "full_attention"]}
    windowed = one | {"layer_types": ["full_attention"]}
    return {
        "qwen3-14b": case("qwen3-14b", "12GB", {}, GENERATED),
        "qwen3-14b measured": case("qwen3-14b", "12GB", one, MEASURED, "measure"),
        "qwen3-14b in GGUF types": case("qwen3-14b", "12GB", one, TYPED, "distill"),
        "gemma-3-12b": case("gemma-3-12b", "12GB", two, {"head": "q6_k", "export": "dense"}),
        "gemma-3-27b draft": case("gemma-3-27b", "12GB", two, draft),
        "qwen3-30b-a3b": case("qwen3-30b-a3b", "12GB", one, {}),
        "gpt-oss-20b": case("gpt-oss-20b", "24GB", windowed, {"quant": {"bits": 2}}),
        "gemma-4-e2b": case("gemma-4-e2b", "24GB", {}, {"max_layers": 1}),
        "gemma-4-e2b later layers": case("gemma-4-e2b", "24GB", shared, {"start_layer": 3}),
    }


def traffic_case(model):
    """The recipe with a 32nd of its windows, each of which is read and written as often.

    The pool reads a window as often in few epochs as in many.
    """
    recipe = yaml.safe_load((RECIPES / f"{model}.yaml").read_text())
    data, gumbel = recipe["data"], recipe["gumbel"]
    statistics = recipe.get("hessian", {}).get("sequences", 128)
    fewer = {
        "data": data | TEXT | {key: data[key] // FEWER for key in ("sequences", "held_out")},
        "hessian": {"sequences": statistics // FEWER},
        "gumbel": gumbel | {"steps": gumbel["steps"] // FEWER, "batch": gumbel["batch"] // 4},
        "validation_steps": 100 // FEWER,
        "eval": TEXT,
        "hardware": {"gpu_memory": "24GB"},  # a larger one would hold all of so few windows
    }
    fewer["gumbel"]["pool"] //= FEWER
    return model, {"num_hidden_layers": 3}, recipe | fewer, "layers/001/propagate"


CASES = {name: case for model in GPUS for name, case in memory_cases(model).items()}
CASES |= small_card_cases()
CASES |= {f"{model} traffic": traffic_case(model) for model in ("llama-3.1-8b", "qwen3-30b-a3b")}


def layer_traffic(jobs):
    """Return the bytes of the second layer's jobs, with all of the recipe's windows."""
    own = [counts for name, counts in jobs.items() if name.startswith("layers/001/")]
    return sum(FEWER * each.get("bytes of activations", 0) + each["other bytes"] for each in own)


def main():
    parser = argparse.ArgumentParser(prog="python -m support.simulated_cuda.sizes")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--json", type=Path, help="also write the counts to this file")
    parser.add_argument("--launches", nargs="+", metavar="TYPE", help="count GPTQ's instead")
    options = parser.parse_args()
    install()
    from recipes import SHAPES

    from support.simulated_cuda.hollow_files import hollow_out_files
    from support.simulated_cuda.real_sizes import launches_per_column, measure

    gc.freeze()
    hollow_out_files()
    counts = {name: launches_per_column(name) for name in options.launches or ()}
    for name, launches in counts.items():
        print(f"{name} takes {launches:.2f} launches a column.")
    for name in options.cases or (() if counts else CASES):
        model, changes, config, until = CASES[name]
        with TemporaryDirectory() as folder:
            jobs = counts[name] = measure(Path(folder), SHAPES[model] | changes, config, until)
        print(f"{name:40}  peak GB  planned")
        for job, own in jobs.items():
            print(f"  {job:38} {own['peak'] / 1e9:8.1f} {own['planned peak'] / 1e9:8.1f}")
        if name.endswith("traffic"):
            print(f"  A layer reads and writes {layer_traffic(jobs) / 1e9:.0f} GB.")
    if options.json:
        options.json.write_text(json.dumps(counts))


if __name__ == "__main__":
    main()
