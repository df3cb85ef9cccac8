"""Record what this checkout plans and stores, for later code to be held to. Run it on a release.

PYTHONPATH=src:tests python -m support.record keys      writes keys.json
PYTHONPATH=src:tests python -m support.record projects  writes format-N.tar.gz
PYTHONPATH=src:tests python -m support.record inputs    writes inputs.tar.gz

Other inputs give other keys, so keep the released ones. Making them needs llama-quantize on PATH.
"""

import gc
import gzip
import json
import shutil
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import yaml

from support import llama_cpp
from support.families import make_family
from support.matrix import CONFIGS, HERE, INPUTS, KEYS, Named, merged, planned_keys, unpack
from support.project import CHECKOUT
from support.stopping import killed_after
from support.stored import SAVED, STEPS, STOPS, training_losses
from support.tiny import make_jsonl, make_model, make_text, make_tokenizer, rewrite

# Room for the default windows, and no head to store.
USUAL = {"max_position_embeddings": 512, "tie_word_embeddings": True}
NARROW = USUAL | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}

STORED = {
    "model": "llama",
    "device": "cpu",
    "threads": 1,
    "data": {"source": "calibration.jsonl", "sequences": 4, "held_out": 2, "length": 16},
    "quant": {"group_size": 32},
    "gumbel": {"steps": STEPS},
    "eval": {"source": "evaluation.txt", "windows": 2, "length": 16},
    "validation_steps": 2,
}
FINISHED = {"quant": {"bits": 2}, "keep_activations": "all"}
# Few linears, since a checkpoint takes tens of bytes a weight.
HALF = {"include": ["v_proj", "down_proj"], "checkpoint_minutes": 1e-9}
DISTILL = {"steps": STEPS, "batch": 2, "validation_steps": 2}
HALF_FINISHED = {
    "gumbel": {"quant": {"bits": 2}},
    "gumbel-paper": {
        "recipe": "paper",
        "phases": "joint",
        "quant": {"bits": "ternary"},
        "gumbel": {"state": "bfloat16", "logit_rate": 0.01, "scale_rate": 0.002},
    },
    "expert_gumbel": {"model": "qwen3_moe", "include": ["experts"], "experts": {"shards": 2}},
    "factor_train": {"quant": {"method": "littlebit", "bits": 1, "group_size": None}},
    "distill-scales": {"gumbel": {"steps": 0}, "distill": DISTILL},
    "distill-codes": {
        "include": ["layers.1.self_attn.v_proj"],
        "gumbel": {"steps": 0},
        "distill": DISTILL | {"train": "codes"},
    },
}


def record_keys(folder):
    unpack(INPUTS, folder)
    keys = {name: planned_keys(folder, name) for name in CONFIGS}
    KEYS.write_text(json.dumps(keys, indent=1) + "\n")


def record_projects(folder):
    make_model(folder / "llama", layers=2, num_key_value_heads=1, **NARROW)
    make_family(folder / "qwen3_moe", "qwen3_moe", num_hidden_layers=1, **NARROW)
    shrink_models(folder)
    write_text(folder)
    finished = Named(folder, "finished").write(merged(STORED, FINISHED))
    finished.gsqflow("run", "--cores", "1")
    (finished.output / "report.html").unlink()  # larger than the results
    shutil.rmtree(folder / ".snakemake", ignore_errors=True)

    losses = {}
    for name, stop in STOPS.items():
        project = Named(folder, name).write(merged(STORED | HALF, HALF_FINISHED[name]))
        losses[name] = training_losses(project.finish(), stop)
        shutil.rmtree(project.output)
        jobs = [job.name for job in project.survey().pending if job.stage == stop.stage]
        with killed_after(stop.stage, jobs.index(stop.job) * STEPS + SAVED):
            project.finish()
    (folder / "uninterrupted-losses.json").write_text(json.dumps(losses, indent=1))
    scrub(folder)
    archive(folder, HERE / f"format-{finished.read('manifest.json')['format']}.tar.gz")


def record_inputs(folder):
    make_model(folder / "llama", intermediate_size=128, **USUAL)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = llama_cpp.TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    make_family(folder / "qwen3_moe", "qwen3_moe", **NARROW)
    make_family(folder / "gemma4", "gemma4", **NARROW)
    deepseek = {"num_hidden_layers": 2, "num_key_value_heads": 2}
    make_family(folder / "deepseek_v3", "deepseek_v3", **NARROW | deepseek)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    llama_cpp.make_wide_model(folder / "wide", intermediate_size=64, **USUAL | heads)
    shrink_models(folder)
    write_text(folder)
    write_further_text(folder)
    table = {"self_attn.qkv_proj": 4, "self_attn.o_proj": 2, "mlp.gate_up_proj": 2}
    allocation = {"format": 1, "bits": {0: table, 1: {"mlp.down_proj": 4}}}
    (folder / "allocation.yaml").write_text(yaml.safe_dump(allocation))

    barely = {"model": "wide", "export": "gguf", "include": "layers.1.mlp.down_proj"}
    project = Named(folder, "source").write(merged(STORED, barely | {"quant": {"bits": 4}}))
    project.finish("export")
    files = project.output / "model.gguf", folder / "wide-Q2_K.gguf"
    llama_cpp.call("llama-quantize", "--allow-requantize", *files, "Q2_K", 1)
    shutil.rmtree(project.output.parent)
    project.config.unlink()
    archive(folder, INPUTS)


def shrink_models(folder):
    """Clear the last bits of the matrices' weights, so that they compress."""

    def coarsen(tensors):
        for tensor in tensors.values():
            if tensor.ndim > 1 and tensor.dtype == torch.bfloat16:
                tensor.view(torch.int16).bitwise_and_(~0b1111)

    for config in folder.glob("*/config.json"):
        rewrite(config.parent, coarsen)


def write_text(folder):
    make_jsonl(folder / "calibration.jsonl", documents=12)
    (folder / "evaluation.txt").write_text(make_text("evaluation", 60))


def write_further_text(folder):
    pairs = [(make_text(f"ask {n}", 3), make_text(f"reply {n}", 10)) for n in range(8)]
    rows = {
        "chats.jsonl": [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in pairs
        ],
        "answers.jsonl": [{"question": q, "answer": a[:2]} for q, a in pairs[:3]],
        "picks.jsonl": [{"q": q, "choices": a.split()[:3], "label": 1} for q, a in pairs],
    }
    for name, own in rows.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in own))
    tickets = (f"{n},{make_text(f'ticket {n}', 12)}\n" for n in range(12))
    (folder / "tickets.csv").write_text("number,answer\n" + "".join(tickets))
    task = {
        "task": "pick",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "picks.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "pick.yaml").write_text(yaml.safe_dump(task))


def scrub(folder):
    """Make the projects look as if they had run in /project, on a machine called host."""
    for path in folder.glob("outputs/*/manifest.json"):
        manifest = json.loads(path.read_text())
        for attempt in manifest["attempts"]:
            attempt.update(host="host", command=["gsqflow", "run", f"{path.parent.name}.yaml"])
        path.write_text(json.dumps(manifest, indent=2).replace(str(folder), "/project") + "\n")
    for path in folder.glob("outputs/*/logs/**/*.log"):
        path.write_text(path.read_text().replace(str(folder), "/project"))


def archive(folder, target):
    def anonymous(entry):
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        entry.mode = 0o755 if entry.isdir() else 0o644
        return entry

    for path in filter(Path.is_file, folder.rglob("*")):
        for private in (folder, CHECKOUT, sys.prefix):
            assert str(private).encode() not in path.read_bytes(), f"{path} names {private}"
    with gzip.GzipFile(target, "wb", mtime=0) as file, tarfile.open(fileobj=file, mode="w") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    recorders = {"keys": record_keys, "projects": record_projects, "inputs": record_inputs}
    if len(sys.argv) != 2 or sys.argv[1] not in recorders:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection in a job would walk all the imports
    with TemporaryDirectory() as scratch:
        recorders[sys.argv[1]](Path(scratch).resolve())
